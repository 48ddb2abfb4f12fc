"""Copies rows and columns out of stored tensors, a bounded window at a time."""

from math import prod

import numpy as np

from ckptflow.containers.dtypes import DTYPES, QUANTISED, byte_size
from ckptflow.containers.stored import Stored, as_matrix, extent
from ckptflow.encodings.bits import Array, Codec, bits_type
from ckptflow.values.files import Files
from ckptflow.values.indices import WINDOW_BYTES, Indices, as_range, bounds, by_matrix, gather


def _matrix_strides(stored: Stored) -> tuple[int, int] | None:
    """None for a tensor of three or more axes whose rows are not evenly spaced."""
    if len(stored.shape) == 2:
        return stored.strides[0], stored.strides[1]
    if len(stored.shape) < 2:
        return (*stored.strides, 1)[0], 0
    return (as_matrix(stored.shape)[1], 1) if stored.is_row_major else None


class StoredReader:
    def __init__(self, files: Files, codec: Codec) -> None:
        self._files, self._codec = files, codec

    def _read_into(self, out: Array, stored: Stored, start: int) -> None:
        self._files.read_into(out.reshape(-1).view(np.uint8).data, stored, start)

    def _window(self, stored: Stored, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        """A strided array that starts at the tensor's `first` value: read if dense, mapped if mostly gaps."""
        kind = bits_type(stored.dtype)
        start, count = stored.offset + first * kind.itemsize, extent(shape, strides)
        byte_strides = [step * kind.itemsize for step in strides]
        if count <= 2 * prod(shape):
            self._read_into(buffer := np.empty(count, kind), stored, start)
            return np.ndarray(shape, kind, buffer, strides=byte_strides)
        return np.ndarray(shape, kind, self._files.mapped(stored, start, count * kind.itemsize), strides=byte_strides)

    def _dequantised(self, stored: Stored, rows: range, columns: range) -> Array:
        kind, row_bytes = DTYPES[stored.dtype], byte_size(stored.dtype, stored.shape[-1:])
        first, stop = columns.start // kind.block, -(-columns.stop // kind.block)
        shape = (len(rows), (stop - first) * kind.size)
        blocks = self._window(stored, rows.start * row_bytes + first * kind.size, shape, (row_bytes, 1))
        values = self._codec.widen(np.ascontiguousarray(blocks), stored.dtype).view(np.uint32)
        return values[:, columns.start - first * kind.block :][:, : len(columns)]

    def copy(self, stored: Stored, rows: Indices, columns: Indices, out: Array) -> None:
        strides = _matrix_strides(stored)
        if strides is None:
            for index, place, inner_rows in by_matrix(rows, stored.shape[-2]):
                first = int(np.dot(np.unravel_index(index, stored.shape[:-2]), stored.strides[:-2]))
                self.copy(
                    stored.strided(stored.shape[-2:], stored.strides[-2:], first), inner_rows, columns, out[place]
                )
        elif strides[0] < strides[1]:
            self._copy_matrix(stored, strides[::-1], columns, as_range(rows), out.T)
        else:
            self._copy_matrix(stored, strides, as_range(rows), columns, out)

    def _copy_matrix(
        self, stored: Stored, strides: tuple[int, int], rows: Indices, columns: Indices, out: Array
    ) -> None:
        row_span, column_span = bounds(rows), bounds(columns)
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
        return gather(window, rows, columns, out)
