"""Copies rows and columns out of stored tensors, a bounded window at a time."""

import mmap
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from ckptflow.containers.dtypes import DTYPES, QUANTISED, byte_size
from ckptflow.containers.stored import Stored, as_matrix, extent, row_major, truncated
from ckptflow.encodings.bits import LIBRARY_CODEC, Array, Codec, bits_type
from ckptflow.errors import InputError
from ckptflow.values.checksums import Checksums

WINDOW_BYTES = 8 << 20
_TILE_ROWS, _TILE_COLUMNS = 256, 512

Indices = range | Array


def read_as(dtype: str) -> str:
    return "float32" if dtype in QUANTISED else dtype


def _bounds(indices: Indices) -> range:
    return indices if isinstance(indices, range) else range(int(indices.min()), int(indices.max()) + 1)


def _as_range(indices: Indices) -> Indices:
    return indices if isinstance(indices, range) or (np.diff(indices) != 1).any() else _bounds(indices)


def _copy_across(out: Array, window: Array) -> None:
    """A transposing copy, through a tile whose rows are padded: rows a power of two apart fight for one cache set."""
    tile = np.empty((_TILE_ROWS, _TILE_COLUMNS + 32), out.dtype)
    for top in range(0, out.shape[0], _TILE_ROWS):
        for left in range(0, out.shape[1], _TILE_COLUMNS):
            place = np.s_[top : top + _TILE_ROWS, left : left + _TILE_COLUMNS]
            used = tile[: out[place].shape[0], : out[place].shape[1]]
            used[...] = window[place]
            out[place] = used


def matrix_strides(stored: Stored) -> tuple[int, int] | None:
    """None for the rare tensor of three or more axes whose rows are not evenly spaced."""
    if len(stored.shape) == 2:
        return stored.strides[0], stored.strides[1]
    if len(stored.shape) == 1:
        return stored.strides[0], 0
    return (as_matrix(stored.shape)[1], 1) if stored.strides == row_major(stored.shape) else None


class Reader(ExitStack):
    """Safe to share between threads."""

    def __init__(self, tensors: Iterable[Stored], codec: Codec = LIBRARY_CODEC) -> None:
        super().__init__()
        self.codec = codec
        self._tensors, self._checksums = list(tensors), Checksums()
        self._descriptors: dict[str, int] = {}

    def __enter__(self) -> Self:
        for path in {tensor.path for tensor in self._tensors}:
            self._descriptors[path] = self.enter_context(Path(path).open("rb", buffering=0)).fileno()
        self._opened_as = self._states()
        return self

    def _states(self) -> dict[str, tuple[int, int]]:
        statuses = {path: os.fstat(descriptor) for path, descriptor in self._descriptors.items()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}

    def confirm_intact(self) -> None:
        for path, member in {(tensor.path, tensor.member) for tensor in self._tensors if tensor.member}:
            self._checksums.confirm(path, member, self._descriptors[path])
        for path, state in self._states().items():
            if state != self._opened_as[path]:
                raise InputError(f"{path}: changed while it was being read; run again once it is complete")

    def _read_into(self, out: Array, stored: Stored, start: int) -> None:
        data = out.reshape(-1).view(np.uint8).data
        if os.preadv(self._descriptors[stored.path], [data], start) < len(data):
            raise truncated(Path(stored.path), start + len(data))
        self._checksums.note(stored, start, data)

    def _window(self, stored: Stored, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        """A strided array that starts at the tensor's `first` value: read if dense, mapped if mostly gaps."""
        kind = bits_type(stored.dtype)
        start, count = stored.offset + first * kind.itemsize, extent(shape, strides)
        byte_strides = [step * kind.itemsize for step in strides]
        if count <= 2 * np.prod(shape):
            self._read_into(buffer := np.empty(count, kind), stored, start)
            return np.ndarray(shape, kind, buffer, strides=byte_strides)
        lead = start % mmap.ALLOCATIONGRANULARITY
        size = lead + count * kind.itemsize
        mapped = mmap.mmap(self._descriptors[stored.path], size, access=mmap.ACCESS_READ, offset=start - lead)
        return np.ndarray(shape, kind, mapped, lead, byte_strides)

    def _dequantised(self, stored: Stored, rows: range, columns: range) -> Array:
        kind, row_bytes = DTYPES[stored.dtype], byte_size(stored.dtype, stored.shape[-1:])
        first, stop = columns.start // kind.block, -(-columns.stop // kind.block)
        shape = (len(rows), (stop - first) * kind.size)
        blocks = self._window(stored, rows.start * row_bytes + first * kind.size, shape, (row_bytes, 1))
        values = self.codec.widen(np.ascontiguousarray(blocks), stored.dtype).view(np.uint32)
        return values[:, columns.start - first * kind.block :][:, : len(columns)]

    def copy(self, stored: Stored, rows: Indices, columns: Indices, out: Array) -> None:
        """Fill `out`, which may be a transposed view, with the bits of `read_as(stored.dtype)`."""
        strides, rows = matrix_strides(stored), _as_range(rows)
        if strides is None:
            tensor = self._window(stored, 0, stored.shape, stored.strides)
            out[...] = tensor[np.unravel_index(rows, stored.shape[:-1])][:, columns]
        elif strides[0] < strides[1]:
            self._copy_matrix(stored, strides[::-1], columns, rows, out.T)
        else:
            self._copy_matrix(stored, strides, rows, columns, out)

    def _copy_matrix(
        self, stored: Stored, strides: tuple[int, int], rows: Indices, columns: Indices, out: Array
    ) -> None:
        row_span, column_span = _bounds(rows), _bounds(columns)
        shape, first = (len(row_span), len(column_span)), row_span.start * strides[0] + column_span.start * strides[1]
        count = extent(shape, strides)
        in_order = isinstance(rows, range) and isinstance(columns, range)
        is_one_run = in_order and count == out.size and (len(columns) == 1 or strides == (len(columns), 1))
        if is_one_run and out.flags.c_contiguous and stored.dtype not in QUANTISED:
            return self._read_into(out, stored, stored.offset + first * out.itemsize)
        if count * out.itemsize > WINDOW_BYTES and len(rows) > 1:
            half = len(rows) // 2
            self._copy_matrix(stored, strides, rows[:half], columns, out[:half])
            return self._copy_matrix(stored, strides, rows[half:], columns, out[half:])
        if stored.dtype in QUANTISED:
            window = self._dequantised(stored, row_span, column_span)
        else:
            window = self._window(stored, first, shape, strides)
        if not isinstance(columns, range):
            window = window[:, columns - column_span.start]
        if not isinstance(rows, range):
            window = window[rows - row_span.start]
        return (_copy_across if out.strides[0] < out.strides[1] else np.copyto)(out, window)
