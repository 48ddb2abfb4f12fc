"""Q3_K to Q6_K: blocks of 256 values, in groups whose scales are themselves quantised."""

import numpy as np
from numpy import float32, uint8

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.ggml.packing import put_bits, put_half
from ckptflow.encodings.ggml.searches import (
    NEGLIGIBLE,
    fit_affine,
    fit_symmetric,
    fit_three_bits,
    fit_unsigned,
    nearest,
    nearest_ints,
    peaks_of,
    weigh,
)
from ckptflow.encodings.lanes import LANES, clamped, load, store

BLOCK = 256
_Q3_K = np.dtype([("hmask", "u1", 32), ("qs", "u1", 64), ("scales_l", "u1", 8), ("scales_h", "u1", 4), ("d", "<u2")])
_Q4_K = np.dtype([("d", "<u2"), ("dmin", "<u2"), ("scales", "u1", 12), ("qs", "u1", 128)])
_Q5_K = np.dtype([("d", "<u2"), ("dmin", "<u2"), ("scales", "u1", 12), ("qh", "u1", 32), ("qs", "u1", 128)])
_Q6_K = np.dtype([("ql", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), ("d", "<u2")])


@kernel
def _round_again(groups: Array, steps: Array, offsets: Array, low: int, high: int, levels: Array) -> None:
    """Under the scales as they are stored. A group whose step is zero keeps the levels that its search gave it."""
    size = groups.shape[1]
    for group in range(len(groups)):
        if steps[group] != 0:
            for i in range(group * size, (group + 1) * size, LANES):
                store(levels, i, clamped(nearest((load(groups, i) + offsets[group]) / steps[group]), low, high) - low)


def encode_q3_k(values: Array, importance: Array | None) -> Array:
    groups, blocks = values.reshape(-1, 16), np.empty(values.size // BLOCK, _Q3_K)
    if importance is None:
        fit = fit_three_bits(groups)
        peaks = peaks_of(scales := fit.scales.reshape(-1, 16))
        factors = -32 / peaks
        codes = (nearest_ints(factors[:, None] * scales).astype(np.int8).clip(-32, 31) + 32).view(uint8)
        codes[peaks == 0] = 0
        d = np.where(peaks == 0, float32(0), 1 / factors)
    else:
        fit = fit_symmetric(groups, weigh(values, importance, 16, BLOCK, 2), 3)
        codes, d, *_ = fit_symmetric(fit.scales.reshape(-1, 16), fit.weights.reshape(-1, 16), 6)
    steps = put_half(blocks, "d", d)[:, None] * (codes.view(np.int8) - 32)
    _round_again(groups, steps.ravel(), fit.minimums, -4, 3, fit.levels)
    put_bits(blocks, "scales_l", codes, bits=4, run=8)
    put_bits(blocks, "scales_h", codes, bits=2, run=4, lowest=4)
    put_bits(blocks, "qs", fit.levels, bits=2, run=32)
    put_bits(blocks, "hmask", fit.levels, bits=1, run=32, lowest=2)
    return blocks


def _six_bits(scales: Array, weights: Array | None, bits: int) -> tuple[Array, Array]:
    """Codes for each block's 8 scales, or minimums, and what one unit of them is worth."""
    if weights is not None:
        codes, unit, *_ = fit_unsigned(scales, weights)
        return codes if bits == 4 else np.minimum(codes, 63), unit
    tops = np.maximum(np.asfortranarray(scales).max(axis=1), 0) + float32(0)  # never -0
    factors = np.where(tops > 0, 63 / tops, float32(0))
    return np.minimum(nearest_ints(factors[:, None] * scales).astype(uint8), 63), tops / 63


def _spread_over_bytes(codes: Array) -> tuple[Array, Array]:
    """The first four codes, each under the top bits of one of the last four; and all eight as they will be read."""
    front = codes[:, :4] | codes[:, 4:] >> 4 << 6
    return front, np.hstack([front & 63, codes[:, 4:] & 15 | front >> 6 << 4])


def encode_affine(bits: int, values: Array, importance: Array | None) -> Array:
    """Q4_K and Q5_K."""
    groups, blocks = values.reshape(-1, 32), np.empty(values.size // BLOCK, _Q4_K if bits == 4 else _Q5_K)
    fit = fit_affine(groups, weigh(values, importance, 32, BLOCK, 2), bits)
    weights = None if importance is None else fit.weights.reshape(-1, 8)
    scales, d = _six_bits(fit.scales.reshape(-1, 8), weights, bits)
    minimums, dmin = _six_bits(-fit.minimums.reshape(-1, 8), weights, bits)
    (scale_bytes, scales), (minimum_bytes, minimums) = _spread_over_bytes(scales), _spread_over_bytes(minimums)
    blocks["scales"] = np.hstack([scale_bytes, minimum_bytes, scales[:, 4:] & 15 | minimums[:, 4:] << 4])
    steps, offsets = put_half(blocks, "d", d)[:, None] * scales, put_half(blocks, "dmin", dmin)[:, None] * minimums
    _round_again(groups, steps.ravel(), offsets.ravel(), 0, (1 << bits) - 1, fit.levels)
    put_bits(blocks, "qs", fit.levels, bits=4, run=32)
    if bits == 5:
        put_bits(blocks, "qh", fit.levels, bits=1, run=32, lowest=4)
    return blocks


def encode_q6_k(values: Array, importance: Array | None) -> Array:
    groups, blocks = values.reshape(-1, 16), np.empty(values.size // BLOCK, _Q6_K)
    weights = None if importance is None else np.tile(importance, len(values)).reshape(groups.shape)
    fit = fit_symmetric(groups, weights, 6)
    peaks = peaks_of(scales := fit.scales.reshape(-1, 16))
    factors = -128 / peaks
    blocks["scales"] = codes = np.minimum(nearest_ints(factors[:, None] * scales), 127).astype(np.int8)
    steps = put_half(blocks, "d", 1 / factors)[:, None] * codes
    _round_again(groups, steps.ravel(), fit.minimums, -32, 31, fit.levels)
    put_bits(blocks, "ql", fit.levels, bits=4, run=64)
    put_bits(blocks, "qh", fit.levels, bits=2, run=32, lowest=4)
    blocks[np.abs(peaks) < NEGLIGIBLE] = np.zeros((), _Q6_K)
    return blocks
