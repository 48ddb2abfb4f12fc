"""Turns assembled rows into the bytes to store. Refuses what is not finite, before or after the cast."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ckptflow.containers.dtypes import QUANTISED, byte_size
from ckptflow.containers.stored import Stored, as_matrix, damaged, row_major
from ckptflow.containers.writer import Bytes
from ckptflow.encodings.bits import Array, all_finite
from ckptflow.encodings.entries import SCALED
from ckptflow.engine.assembly import Assembler
from ckptflow.errors import CkptflowError, InputError, RefusalError
from ckptflow.plan.output import Planned
from ckptflow.plan.precision import copies_blocks
from ckptflow.values import Tensor
from ckptflow.values.reading import Reader

SLICE_VALUES = 1 << 19  # quantised at once: a transposed chunk is far larger, and a search keeps several copies
_SLICE_ROWS = 16  # the searches pad their rows to a multiple of this


def is_quantised(tensor: Planned) -> bool:
    return tensor.dtype in QUANTISED or tensor.dtype in SCALED


def _slices(tensor: Planned, rows: range, values: int) -> Iterator[range]:
    """None holds rows of two experts that an imatrix weighs differently."""
    step, top = max(_SLICE_ROWS, values // tensor.view.shape[-1] // _SLICE_ROWS * _SLICE_ROWS), rows.start
    height = tensor.view.shape[-2] if tensor.importance else rows.stop
    while top < rows.stop:
        yield (part := range(top, min(top + step, rows.stop, top - top % height + height)))
        top = part.stop


class Encoder:
    def __init__(
        self,
        stored: Mapping[str, Tensor],
        reader: Reader,
        slice_values: int,
        each: Callable[..., Iterable[Sequence[Array]]],
    ) -> None:
        """`each` maps the quantiser over the slices of a chunk."""
        self._slice_values, self._each = min(slice_values, SLICE_VALUES), each
        self._stored, self._reader, self.assembler = stored, reader, Assembler(stored, reader)

    def encode(self, tensor: Planned, rows: range) -> list[Bytes]:
        """These rows' share of each of the tensor's entries."""
        with np.errstate(all="ignore"):
            try:
                parts = self._rounded(tensor, rows)
            except OverflowError:
                raise self._explain(tensor, rows) from None
        return [part.reshape(-1).view(np.uint8).data for part in parts]

    def _rounded(self, tensor: Planned, rows: range) -> Sequence[Array]:
        codec, (bits, dtype) = self._reader.codec, self.assembler.unrounded(tensor.view, rows)
        if not tensor.verbatim and not all_finite(bits, dtype):
            raise OverflowError(dtype)
        if copies_blocks(self._stored, tensor):
            return [self._source_blocks(tensor, rows)]
        if is_quantised(tensor):
            return self._quantised(tensor, rows, bits, dtype)
        if dtype != tensor.dtype:
            bits = codec.narrow(codec.widen(bits, dtype), tensor.dtype)
            if not tensor.verbatim and not all_finite(bits, tensor.dtype):
                raise OverflowError(tensor.dtype)
        return [bits]

    def _source_blocks(self, tensor: Planned, rows: range) -> Array:
        source = self._stored[tensor.view.pieces[0].tensor]
        assert isinstance(source, Stored)
        shape = as_matrix(source.shape)[0], byte_size(source.dtype, source.shape[-1:])
        as_bytes = Stored(source.path, source.offset, "uint8", shape, row_major(shape))
        return self._reader.bits(as_bytes, rows, range(shape[1]))

    def _quantised(self, tensor: Planned, rows: range, bits: Array, dtype: str) -> Sequence[Array]:
        from ckptflow.encodings.schemes import encode

        @np.errstate(all="ignore")
        def quantise(part: range) -> Sequence[Array]:
            values = self._reader.codec.widen(bits[part.start - rows.start : part.stop - rows.start], dtype)
            return encode(values, tensor.dtype, tensor.scale_dtype, self._importance(tensor, part.start))

        results = list(self._each(quantise, _slices(tensor, rows, self._slice_values)))
        return [np.concatenate(entry) for entry in zip(*results, strict=True)] if results[1:] else results[0]

    def _importance(self, tensor: Planned, row: int) -> Array | None:
        if not tensor.importance:
            return None
        sums, counts, expert = tensor.importance.sums, tensor.importance.counts, row // tensor.view.shape[-2]
        found: Array = self._reader.floats(sums, range(expert, expert + 1), range(sums.shape[1]))[0]
        if isinstance(counts, int):
            found /= max(1, counts)
        else:
            count = self._reader.whole(counts)[expert * counts.shape[0] // sums.shape[0], 0]
            found = found / count if count > 0 else np.ones_like(found)  # the calibration never reached this expert
        if not (np.isfinite(found) & (found >= 0)).all():
            raise damaged(sums.path, f"the importance of {tensor.name} is negative or not finite")
        return found

    def _explain(self, tensor: Planned, rows: range) -> CkptflowError:
        self._reader.confirm_intact()  # damage is the likelier cause
        largest = (0.0, "")
        for where, bits, dtype, scale in self.assembler.ingredients(tensor.view, rows):
            if not all_finite(bits, dtype):
                return InputError(f"{where} holds NaN or infinity; the training run diverged or the file is damaged")
            values = bits.view(np.float64) if dtype == "float64" else self._reader.codec.widen(bits, dtype)
            largest = max(largest, (float(np.abs(values).max()) * scale, where))
        size, where = largest
        wider = "bfloat16 or float32" if size < 3.3e38 else "float32" if size < 3.4e38 else "native"
        return RefusalError(f"{where} reaches {size:.4g}, which overflows {tensor.dtype}; ask for {wider}")
