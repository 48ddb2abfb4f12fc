"""Makes a range of rows of a view, before any rounding."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from ckptflow.containers.stored import Stored, as_matrix
from ckptflow.encodings.bits import LIBRARY_CODEC, Array, bits_type
from ckptflow.plan.view import Piece, View
from ckptflow.plan.walk import Walk
from ckptflow.values.reading import Indices, Reader, matrix_strides, read_as

CHUNK_VALUES = 1 << 19
TRANSPOSED_CHUNK_VALUES = 16 << 20  # for all threads together; each such chunk passes over the whole stored tensor


@lru_cache(maxsize=64)
def _indices(walk: Walk) -> Indices:
    return range(walk.start, walk.start + walk.length) if walk.is_span else np.array(walk.indices())


def _overlaps(view: View, rows: range) -> Iterator[tuple[Piece, range]]:
    for piece in view.pieces:
        if shared := range(max(rows.start, piece.top), min(rows.stop, piece.top + piece.rows.length)):
            yield piece, shared


class Assembler:
    def __init__(self, stored: Mapping[str, Stored], reader: Reader) -> None:
        self._stored, self.reader, self._codec = stored, reader, reader.codec

    def chunks(self, view: View, threads: int = 1) -> list[range]:
        rows, columns = as_matrix(view.shape)
        is_transposed = any(map(self._crosses_rows, view.pieces))
        values = TRANSPOSED_CHUNK_VALUES // max(2, threads) if is_transposed else CHUNK_VALUES
        # A power of two, so that chunks end where heads do and no row is read twice.
        step = 1 << max(1, values // max(1, columns)).bit_length() - 1
        return [range(top, min(top + step, rows)) for top in range(0, rows if columns else 0, step)]

    def _crosses_rows(self, piece: Piece) -> bool:
        strides = matrix_strides(self._stored[piece.tensor]) or (1, 0)
        return piece.transposed != (strides[0] < strides[1])

    def _copy(self, piece: Piece, rows: range, out: Array) -> None:
        wanted = _indices(piece.rows)[rows.start - piece.top : rows.stop - piece.top], _indices(piece.columns)
        if piece.transposed:
            self.reader.copy(self._stored[piece.tensor], wanted[1], wanted[0], out.T)
        else:
            self.reader.copy(self._stored[piece.tensor], *wanted, out)

    def _piece(self, piece: Piece, rows: range) -> tuple[Array, str]:
        dtype = read_as(self._stored[piece.tensor].dtype)
        self._copy(piece, rows, bits := np.empty((len(rows), piece.columns.length), bits_type(dtype)))
        return bits, dtype

    def unrounded(self, view: View, rows: range) -> tuple[Array, str]:
        """The rows' bits and their dtype: the source's own, or float32 where they are scaled or mixed."""
        if view.constant:
            return np.array(view.constant, np.float32)[rows, None].view(np.uint32), "float32"
        shape, overlaps = (len(rows), as_matrix(view.shape)[1]), list(_overlaps(view, rows))
        dtypes = {read_as(self._stored[piece.tensor].dtype) for piece in view.pieces}
        as_stored = len(dtypes) == 1 and all(piece.scale == 1 for piece in view.pieces)
        dtype = dtypes.pop() if as_stored else "float32"
        is_covered = sum(len(shared) * piece.columns.length for piece, shared in overlaps) == shape[0] * shape[1]
        out = (np.empty if is_covered else np.zeros)(shape, bits_type(dtype))
        for piece, shared in overlaps:
            place = out[shared.start - rows.start : shared.stop - rows.start, piece.left :][:, : piece.columns.length]
            if as_stored:
                self._copy(piece, shared, place)
            else:
                values = self._codec.widen(*self._piece(piece, shared))
                np.multiply(values, np.float32(piece.scale), out=place.view(np.float32))
        return out, dtype

    def ingredients(self, view: View, rows: range) -> Iterator[tuple[str, Array, str, float]]:
        """For messages: where each piece of these rows is stored, its bits, their dtype and its scale."""
        for piece, shared in _overlaps(view, rows):
            yield f"{self._stored[piece.tensor].path}: {piece.tensor}", *self._piece(piece, shared), piece.scale


def are_equal(stored: Mapping[str, Stored], first: View, second: View) -> bool:
    """Stops at the first difference, so telling two tensors apart reads almost nothing."""
    if [stored[piece.tensor] for piece in first.pieces] == [stored[piece.tensor] for piece in second.pieces]:
        return True
    with Reader(stored[piece.tensor] for piece in (*first.pieces, *second.pieces)) as reader, np.errstate(all="ignore"):
        assembler = Assembler(stored, reader)
        for rows in assembler.chunks(first):
            (ours, our_dtype), (theirs, their_dtype) = (assembler.unrounded(view, rows) for view in (first, second))
            if our_dtype != their_dtype:
                ours, theirs = LIBRARY_CODEC.widen(ours, our_dtype), LIBRARY_CODEC.widen(theirs, their_dtype)
            if not np.array_equal(ours, theirs):
                reader.confirm_intact()  # a flipped bit must not pass for an untied head
                return False
    return True
