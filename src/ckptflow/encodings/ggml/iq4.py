"""IQ4_NL and IQ4_XS: sixteen levels that lie closer together near zero."""

import numpy as np
from numpy import float32

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.ggml.packing import put_bits, put_half
from ckptflow.encodings.ggml.searches import NEGLIGIBLE, nearest_ints, peaks_of, read_tile, read_weights, weigh
from ckptflow.encodings.lanes import LANES, Lanes, filled, helper, load, magnitude, new_tile, store, where

GROUP = 32
_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], float32)
_MIDPOINTS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_CODES = np.arange(16, dtype=float32)
_IQ4_NL = np.dtype([("d", "<u2"), ("qs", "u1", 16)])
_IQ4_XS = np.dtype([("d", "<u2"), ("scales_h", "u1", 2), ("scales_l", "u1", 4), ("qs", "u1", 128)])


@helper
def _of_nearest(x: Lanes, table: Array) -> Lanes:
    """What `table` holds for the level nearest to x; on a tie, the upper."""
    found = filled(table[15])
    for code in range(14, -1, -1):
        found = where(x < _MIDPOINTS[code], table[code], found)
    return found


@kernel
def _search(groups: Array, weights: Array | None, scales: Array) -> None:
    """Maps the peak to +127, then to 15 places around -127, and fits a scale to each rounding by least squares."""
    x, w = new_tile(), new_tile()
    for first in range(0, len(groups), LANES):
        peak = read_tile(groups, first, x)
        read_weights(weights, first, x, GROUP, w)
        scale = best = filled(0)
        for trial in range(16):
            factor = (trial - 8 - 127) / peak if trial else 1 / (peak / 127)
            products = squares = filled(0)
            for i in range(GROUP):
                level = _of_nearest(factor * x[i], _LEVELS)
                products += w[i] * level * x[i]
                squares += w[i] * level * level
            wins = squares > 0
            if trial:
                wins &= products * products > best * squares
            scale = where(wins, products / squares, scale)
            best = where(wins, scale * products, best)
        store(scales, first, where(magnitude(peak) < NEGLIGIBLE, 0, scale))


@kernel
def _round(groups: Array, steps: Array, codes: Array) -> None:
    for group in range(len(groups)):
        factor = float32(1) / steps[group] if steps[group] else float32(0)
        for i in range(group * GROUP, (group + 1) * GROUP, LANES):
            store(codes, i, _of_nearest(factor * load(groups, i), _CODES))


def _scales(values: Array, importance: Array | None, block: int) -> Array:
    groups = values.reshape(-1, GROUP)
    _search(groups, weigh(values, importance, GROUP, block, 2), scales := np.empty(len(groups), float32))
    return scales


def _put_values(blocks: Array, values: Array, steps: Array) -> Array:
    """ggml rounds them under the scale as it was before it became a float16."""
    _round(values.reshape(-1, GROUP), steps.ravel(), codes := np.empty(values.size, np.uint8))
    put_bits(blocks, "qs", codes, bits=4, run=16)
    return blocks


def encode_nl(values: Array, importance: Array | None) -> Array:
    blocks, scales = np.empty(values.size // GROUP, _IQ4_NL), _scales(values, importance, GROUP)
    put_half(blocks, "d", scales)
    return _put_values(blocks, values, scales)


def encode_xs(values: Array, importance: Array | None) -> Array:
    blocks, scales = np.empty(values.size // 256, _IQ4_XS), _scales(values, importance, 256).reshape(-1, 8)
    d = -(peaks_of(scales) + float32(0)) / 32
    put_half(blocks, "d", d)
    codes = nearest_ints(np.where(d == 0, float32(0), 1 / d)[:, None] * scales).clip(-32, 31).astype(np.int8)
    put_bits(blocks, "scales_l", (codes + 32).view(np.uint8), bits=4, run=1)
    put_bits(blocks, "scales_h", (codes + 32).view(np.uint8), bits=2, run=1, lowest=4)
    return _put_values(blocks, values, d[:, None] * codes)
