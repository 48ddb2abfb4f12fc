"""Choices of rows or columns, and copies by them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ckptflow.encodings.bits import Array

WINDOW_BYTES = 8 << 20
_TILE_ROWS, _TILE_COLUMNS = 256, 512

Indices = range | Array  # a range has a step of 1


def bounds(indices: Indices) -> range:
    return indices if isinstance(indices, range) else range(int(indices.min()), int(indices.max()) + 1)


def as_range(indices: Indices) -> Indices:
    return indices if isinstance(indices, range) or (np.diff(indices) != 1).any() else bounds(indices)


def _copy_across(out: Array, window: Array) -> None:
    """A transposing copy, through a tile whose rows are padded: rows a power of two apart fight for one cache set."""
    tile = np.empty((_TILE_ROWS, _TILE_COLUMNS + 32), out.dtype)
    for top in range(0, out.shape[0], _TILE_ROWS):
        for left in range(0, out.shape[1], _TILE_COLUMNS):
            place = np.s_[top : top + _TILE_ROWS, left : left + _TILE_COLUMNS]
            used = tile[: out[place].shape[0], : out[place].shape[1]]
            used[...] = window[place]
            out[place] = used


def gather(window: Array, rows: Indices, columns: Indices, out: Array) -> None:
    """From a window that holds the bounds of `rows` and `columns`."""
    if not isinstance(columns, range):
        window = window[:, columns - columns.min()]
    if not isinstance(rows, range):
        window = window[rows - rows.min()]
    is_across = (out.strides[0] < out.strides[1]) != (window.strides[0] < window.strides[1]) and min(out.shape) > 1
    if is_across and out.strides[0] > out.strides[1]:
        out, window = out.T, window.T
    (_copy_across if is_across else np.copyto)(out, window)


def by_matrix(rows: Indices, height: int) -> Iterator[tuple[int, slice, Indices]]:
    """Runs of rows in one matrix of a stack: the matrix, the run's place in `rows`, and its rows in that matrix."""
    matrices, inner = np.divmod(np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows, height)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(matrices)) + 1, len(rows)]):
        yield int(matrices[start]), slice(start, stop), as_range(inner[start:stop])


def shifted(indices: Indices, offset: int) -> Indices:
    return range(indices.start + offset, indices.stop + offset) if isinstance(indices, range) else indices + offset


def overlap(indices: range, start: int, length: int) -> tuple[slice, range] | None:
    """What `indices` share with a run: its place among them, and its place in the run."""
    first, stop = max(indices.start, start), min(indices.stop, start + length)
    if first >= stop:
        return None
    return slice(first - indices.start, stop - indices.start), range(first - start, stop - start)
