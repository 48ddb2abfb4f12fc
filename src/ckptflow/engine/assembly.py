"""Makes a range of rows of a view, before any rounding."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ckptflow.containers.stored import as_matrix
from ckptflow.encodings.bits import Array, bits_type
from ckptflow.plan.view import Piece, View
from ckptflow.plan.walk import Walk
from ckptflow.values import Tensor, is_column_major, read_as
from ckptflow.values.reading import Indices, Reader

CHUNK_VALUES = 1 << 19
TRANSPOSED_CHUNK_VALUES = 16 << 20  # for all threads together; each such chunk passes over the whole stored tensor
_SURVEYS_KEPT = 64
_FUNCTIONS = {"-exp(x)": lambda values: -np.exp(values), "log(-x)": lambda values: np.log(-values)}


@lru_cache(maxsize=64)
def _indices(walk: Walk) -> Indices:
    return range(walk.start, walk.start + walk.length) if walk.is_span else np.array(walk.indices())


class _Survey(NamedTuple):
    """What every chunk of a view needs to know. A view of experts has hundreds of pieces, and thousands of chunks."""

    view: View
    places: list[range]  # the rows of the view that each piece fills
    as_stored: str | None  # the dtype, if the pieces can be copied bit for bit


def _chunks(rows: int, columns: int, values: int) -> list[range]:
    # A power of two, so that chunks end where heads do and no row is read twice.
    step = 1 << max(1, values // max(1, columns)).bit_length() - 1
    return [range(top, min(top + step, rows)) for top in range(0, rows if columns else 0, step)]


class Assembler:
    def __init__(self, stored: Mapping[str, Tensor], reader: Reader) -> None:
        self._stored, self.reader, self._codec = stored, reader, reader.codec
        self._surveys: dict[int, _Survey] = {}
        self._means: dict[View, Array] = {}

    def chunks(self, view: View, threads: int = 1) -> list[range]:
        is_transposed = any(piece.transposed != is_column_major(self._stored[piece.tensor]) for piece in view.pieces)
        values = TRANSPOSED_CHUNK_VALUES // max(2, threads) if is_transposed else CHUNK_VALUES
        return _chunks(*as_matrix(view.shape), values)

    def _survey(self, view: View) -> _Survey:
        if not (survey := self._surveys.get(id(view))):  # the survey keeps the view alive, so its id stays its own
            dtypes = {read_as(self._stored[piece.tensor]) for piece in view.pieces}
            is_plain = len(dtypes) == 1 and all(piece.scale == 1 and not piece.is_mapped for piece in view.pieces)
            places = [range(p.top, p.top + p.rows.length * p.steps[0], p.steps[0]) for p in view.pieces]
            if len(self._surveys) >= _SURVEYS_KEPT:
                self._surveys.clear()
            self._surveys[id(view)] = survey = _Survey(view, places, dtypes.pop() if is_plain else None)
        return survey

    def _overlaps(self, view: View, rows: range) -> Iterator[tuple[Piece, slice, range]]:
        """Each piece that has some of these rows: which of its own rows they are, and where they lie in the view."""
        for piece, place in zip(view.pieces, self._survey(view).places, strict=True):
            if place.start < rows.stop and rows.start < place.stop:
                own = slice(*(len(range(place.start, end, place.step)) for end in (rows.start, rows.stop)))
                if shared := place[own]:
                    yield piece, own, shared

    def _copy(self, piece: Piece, own: slice, out: Array) -> None:
        wanted = _indices(piece.rows)[own], _indices(piece.columns)
        if piece.transposed:
            self.reader.copy(self._stored[piece.tensor], wanted[1], wanted[0], out.T)
        else:
            self.reader.copy(self._stored[piece.tensor], *wanted, out)

    def _piece(self, piece: Piece, own: slice, count: int) -> tuple[Array, str]:
        dtype = read_as(self._stored[piece.tensor])
        self._copy(piece, own, bits := np.empty((count, piece.columns.length), bits_type(dtype)))
        return bits, dtype

    def _compute(self, piece: Piece, own: slice, out: Array) -> None:
        values = self._codec.widen(*self._piece(piece, own, len(out)))
        if not piece.is_mapped:
            np.multiply(values, np.float32(piece.scale), out=out)
            return
        exact = values.astype(np.float64)
        out[...] = (_FUNCTIONS[piece.function](exact) if piece.function else exact) * piece.scale + piece.shift

    def _mean_row(self, view: View) -> Array:
        if view not in self._means:
            real = View((view.mean_of_first, *view.shape[1:]), view.pieces)
            chunks = _chunks(*as_matrix(real.shape), CHUNK_VALUES)  # the same on any number of threads
            total = np.sum([self.floats(real, rows).sum(axis=0, dtype=np.float64) for rows in chunks], axis=0)
            self._means[view] = (total / view.mean_of_first).astype(np.float32)
        return self._means[view]

    def unrounded(self, view: View, rows: range) -> tuple[Array, str]:
        """The rows' bits and their dtype: the source's own, or float32 where they are computed or mixed."""
        if view.constant:
            return np.array(view.constant, np.float32)[rows, None].view(np.uint32), "float32"
        shape, overlaps = (len(rows), as_matrix(view.shape)[1]), list(self._overlaps(view, rows))
        has_means = 0 < view.mean_of_first < rows.stop
        as_stored = None if has_means else self._survey(view).as_stored
        is_covered = sum(len(shared) * piece.columns.length for piece, _, shared in overlaps) == shape[0] * shape[1]
        out = (np.empty if is_covered else np.zeros)(shape, bits_type(as_stored or "float32"))
        for piece, own, shared in overlaps:
            place = out[shared.start - rows.start :: shared.step, piece.left :: piece.steps[1]]
            place = place[: len(shared), : piece.columns.length]
            if as_stored:
                self._copy(piece, own, place)
            else:
                self._compute(piece, own, place.view(np.float32))
        if has_means:
            out.view(np.float32)[max(0, view.mean_of_first - rows.start) :] = self._mean_row(view)
        return out, as_stored or "float32"

    def floats(self, view: View, rows: range) -> Array:
        return self._codec.widen(*self.unrounded(view, rows))

    def ingredients(self, view: View, rows: range) -> Iterator[tuple[str, Array, str, float]]:
        """For messages: where each piece of these rows is stored, its bits, their dtype and its scale."""
        for piece, own, shared in self._overlaps(view, rows):
            where = f"{self._stored[piece.tensor].path}: {piece.tensor}"
            yield where, *self._piece(piece, own, len(shared)), piece.scale
