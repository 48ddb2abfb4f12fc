"""Reads rows and columns of any kind of source tensor, in bounded memory."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import lru_cache
from typing import Self

import numpy as np

from ckptflow.containers.stored import Stored, as_matrix
from ckptflow.encodings.bits import LIBRARY_CODEC, Array, Codec, bits_type
from ckptflow.values.files import Files
from ckptflow.values.indices import WINDOW_BYTES, Indices, as_range, bounds, by_matrix, gather, overlap, shifted
from ckptflow.values.tensors import (
    Dequantised,
    Joined,
    Merged,
    Reshaped,
    Selected,
    Tensor,
    Transposed,
    read_as,
    stored_parts,
)
from ckptflow.values.windows import StoredReader

__all__ = ["Indices", "Reader"]


class Reader(ExitStack):
    """A context manager, safe to share between threads."""

    def __init__(self, tensors: Iterable[Tensor], codec: Codec = LIBRARY_CODEC) -> None:
        super().__init__()
        self.codec, self._tensors = codec, tuple(tensors)
        # For what every chunk of a tensor needs again, such as an adapter's matrices.
        self.whole = lru_cache(8)(self._whole)
        self._row_factors = lru_cache(8)(self._measure_rows)

    def __enter__(self) -> Self:
        self._files = Files(stored_parts(self._tensors))
        self._stored = StoredReader(self._files, self.codec)
        for release in (self._files.close, self.whole.cache_clear, self._row_factors.cache_clear):
            self.callback(release)
        return self

    def confirm_intact(self) -> None:
        """Raises if a file has changed since the reader was entered, or fails its own checksum."""
        self._files.confirm_intact()

    def copy(self, tensor: Tensor, rows: Indices, columns: Indices, out: Array) -> None:
        """Fills `out`, which may be a transposed view, with the bits of `read_as(tensor)`."""
        match tensor:
            case Stored():
                self._stored.copy(tensor, rows, columns, out)
            case Transposed():
                height, width = tensor.shape[-2:]
                for index, place, inner_rows in by_matrix(rows, height):
                    self.copy(tensor.inner, shifted(columns, index * width), inner_rows, out[place].T)
            case Selected():
                counts, steps = zip(*tensor.loops, strict=True)
                inner_rows = tensor.start + np.dot(steps, np.unravel_index(np.asarray(rows), counts))
                self.copy(tensor.inner, inner_rows, columns, out)
            case _:
                self._copy_computed(tensor, as_range(rows), columns, out)

    def bits(self, tensor: Tensor, rows: range, columns: range) -> Array:
        out = np.empty((len(rows), len(columns)), bits_type(read_as(tensor)))
        self.copy(tensor, rows, columns, out)
        return out

    def floats(self, tensor: Tensor, rows: range, columns: range) -> Array:
        """A new float32 array."""
        return self.codec.widen(self.bits(tensor, rows, columns), read_as(tensor))

    def _whole(self, tensor: Stored) -> Array:
        return self.floats(tensor, *map(range, as_matrix(tensor.shape)))

    def _measure_rows(self, tensor: Merged) -> Array:
        from ckptflow.values.merging import row_factors

        return row_factors(self, tensor)

    def _copy_computed(
        self, tensor: Reshaped | Joined | Dequantised | Merged, rows: Indices, columns: Indices, out: Array
    ) -> None:
        row_span, column_span = bounds(rows), bounds(columns)
        width = tensor.shape[-1] if isinstance(tensor, Reshaped) else len(column_span)
        if len(row_span) * width * out.itemsize > WINDOW_BYTES and len(rows) > 1:
            half = len(rows) // 2
            self._copy_computed(tensor, rows[:half], columns, out[:half])
            self._copy_computed(tensor, rows[half:], columns, out[half:])
        elif isinstance(rows, range) and isinstance(columns, range) and out.flags.c_contiguous:
            self._fill(tensor, rows, columns, out)
        else:
            self._fill(tensor, row_span, column_span, window := np.empty((len(row_span), len(column_span)), out.dtype))
            gather(window, rows, columns, out)

    def _fill(self, tensor: Reshaped | Joined | Dequantised | Merged, rows: range, columns: range, out: Array) -> None:
        """The modules that compute are imported late, because they load numba."""
        match tensor:
            case Reshaped():
                self._fill_reshaped(tensor, rows, columns, out)
            case Joined():
                self._fill_joined(tensor, rows, columns, out)
            case Dequantised():
                from ckptflow.values.dequantising import dequantise

                dequantise(self, tensor, rows, columns, out.view(np.float32))
            case Merged():
                from ckptflow.values.merging import merge

                merge(self, tensor, rows, columns, values := out.view(np.float32))
                if tensor.magnitudes:
                    values *= self._row_factors(tensor)[rows.start : rows.stop]

    def _fill_reshaped(self, tensor: Reshaped, rows: range, columns: range, out: Array) -> None:
        width = as_matrix(tensor.shape)[1]
        window = out if len(columns) == width else np.empty((len(rows), width), out.dtype)
        run = range(rows.start * width, rows.stop * width)
        if len(tensor.inner.shape) == 1:
            self.copy(tensor.inner, run, range(1), window.reshape(-1, 1))
        else:
            self.copy(tensor.inner, range(1), run, window.reshape(1, -1))
        if window is not out:
            out[...] = window[:, columns.start : columns.stop]

    def _fill_joined(self, tensor: Joined, rows: range, columns: range, out: Array) -> None:
        dtype = read_as(tensor)
        for part in tensor.parts:
            height, width = as_matrix(part.tensor.shape)
            if (down := overlap(rows, part.top, height)) and (across := overlap(columns, part.left, width)):
                if read_as(part.tensor) == dtype:
                    self.copy(part.tensor, down[1], across[1], out[down[0], across[0]])
                else:
                    out[down[0], across[0]] = self.floats(part.tensor, down[1], across[1]).view(np.uint32)
