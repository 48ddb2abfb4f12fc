"""The compiled loops of merging and dequantising. Each gives the same bits on any processor."""

from typing import Any

import numpy as np
from numba import float32, uint64
from numba.extending import intrinsic

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel

_COLUMNS = 512  # at a time, so that the sums stay in the nearest cache


@intrinsic
def _fused(_context: Any, _x: Any, _y: Any, _total: Any) -> Any:
    """x × y + total, rounded once, as IEEE 754 defines it."""
    return float32(float32, float32, float32), lambda _context, builder, _signature, operands: builder.fma(*operands)


_fma: Any = _fused


@kernel
def add_product(left: Array, right: Array, first_column: int, scale: float, out: Array) -> None:
    """out += scale × left @ right[:, first_column:]. BLAS would order each sum to suit the processor."""
    rank, factor = left.shape[1], np.float32(scale)
    room = np.empty((2, _COLUMNS), np.float32)
    for start in range(0, out.shape[1], _COLUMNS):
        count, at = min(_COLUMNS, out.shape[1] - start), first_column + start
        upper, lower = room[0], room[1]
        for top in range(0, out.shape[0], 2):  # two rows share each load of `right`
            x, y = left[top], left[min(top + 1, out.shape[0] - 1)]
            room[:] = 0
            for k in range(0, rank - 3, 4):
                a, b, c, d = right[k, at:], right[k + 1, at:], right[k + 2, at:], right[k + 3, at:]
                x0, x1, x2, x3, y0, y1, y2, y3 = x[k], x[k + 1], x[k + 2], x[k + 3], y[k], y[k + 1], y[k + 2], y[k + 3]
                for n in range(count):
                    p, q, r, s = a[n], b[n], c[n], d[n]
                    upper[n] = _fma(x3, s, _fma(x2, r, _fma(x1, q, _fma(x0, p, upper[n]))))
                    lower[n] = _fma(y3, s, _fma(y2, r, _fma(y1, q, _fma(y0, p, lower[n]))))
            for k in range(rank - rank % 4, rank):
                a, x0, y0 = right[k, at:], x[k], y[k]
                for n in range(count):
                    upper[n], lower[n] = _fma(x0, a[n], upper[n]), _fma(y0, a[n], lower[n])
            for row in range(min(2, out.shape[0] - top)):
                target, sums = out[top + row, start:], room[row]
                for n in range(count):
                    target[n] += sums[n] * factor


@kernel
def row_lengths(values: Array, out: Array) -> None:
    for row in range(values.shape[0]):
        total = 0.0
        for value in values[row]:
            total += np.float64(value) * np.float64(value)
        out[row] = np.sqrt(total)


@kernel
def unpack(streams: Array, bits: int, out: Array) -> None:
    """Each row of bytes to its integers of `bits` bits, lowest first."""
    for row in range(out.shape[0]):
        stream, codes = streams[row], out[row]
        if bits == 4:
            for n in range(codes.size // 2):
                codes[2 * n], codes[2 * n + 1] = stream[n] & 15, stream[n] >> 4
        else:
            for n in range(codes.size):
                low, high = uint64(n * bits >> 3), uint64((n * bits + bits - 1) >> 3)
                codes[n] = (stream[low] | stream[high] << 8) >> (n * bits & 7) & (1 << bits) - 1


@kernel
def scale_levels(codes: Array, levels: Array, scales: Array, row_tiles: Array, column_tiles: Array, out: Array) -> None:
    for row in range(out.shape[0]):
        found, scale, target = codes[row], scales[row_tiles[row]], out[row]
        for n in range(target.size):
            target[n] = levels[found[n]] * scale[column_tiles[n]]


@kernel
def scale_shifted_levels(
    codes: Array, levels: Array, tiles: Array, row_tiles: Array, column_tiles: Array, out: Array
) -> None:
    """`tiles` has the zero, scale and bias of each."""
    for row in range(out.shape[0]):
        found, tile, target = codes[row], tiles[row_tiles[row]], out[row]
        for n in range(target.size):
            at = column_tiles[n]
            target[n] = (levels[found[n]] - tile[at, 0]) * tile[at, 1] + tile[at, 2]
