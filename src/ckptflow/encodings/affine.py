"""MLX's affine quantisation, in the bytes that `mlx.core.quantize` gives: a value is level * scale + bias."""

import numpy as np
from numpy import float32

from ckptflow.encodings import casts
from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.entries import AFFINE_GROUP
from ckptflow.encodings.lanes import LANES, clamped, larger, largest, load, rounded, smaller, smallest, store

_SMALLEST_STEP = float32(1e-7)


@kernel
def _round(groups: Array, top: int, scales: Array, biases: Array, levels: Array) -> None:
    """The bias is the extreme of the larger magnitude, and the step is stretched so that zero falls on a level."""
    size = groups.shape[1]
    for group in range(len(groups)):
        lows = highs = load(groups, group * size)
        for i in range(group * size + LANES, (group + 1) * size, LANES):
            lows, highs = smaller(lows, load(groups, i)), larger(highs, load(groups, i))
        low, high = smallest(lows), largest(highs)
        step = max((high - low) / float32(top), _SMALLEST_STEP)
        edge, step = (low, step) if abs(low) > abs(high) else (high, -step)
        count = np.rint(edge / step)
        scales[group], biases[group] = (edge / count, edge) if count else (step, float32(0))
    for group in range(len(groups)):
        for i in range(group * size, (group + 1) * size, LANES):
            store(levels, i, clamped(rounded((load(groups, i) - biases[group]) / scales[group]), 0, top))


@kernel
def _pack_four_bits(pairs: Array, out: Array) -> None:
    for n in range(pairs.size):
        out[n] = pairs[n] | pairs[n] >> 4


@kernel
def _pack_six_bits(fours: Array, out: Array) -> None:
    for n in range(fours.size):
        word = fours[n] & 0x3F | fours[n] >> 2 & 0xFC0 | fours[n] >> 4 & 0x3_F000 | fours[n] >> 6 & 0xFC_0000
        out[3 * n], out[3 * n + 1], out[3 * n + 2] = word, word >> 8, word >> 16


def encode(values: Array, bits: int, scale_dtype: str) -> tuple[Array, Array, Array]:
    """The levels as a stream of bits, lowest first; the scales; the biases."""
    groups = values.reshape(-1, AFFINE_GROUP)
    scales, biases = np.empty((2, len(groups)), float32)
    _round(groups, (1 << bits) - 1, scales, biases, levels := np.empty(values.size, np.uint8))
    stream = levels if bits == 8 else np.empty(values.size * bits // 8, np.uint8)
    if bits == 4:
        _pack_four_bits(levels.view(np.uint16), stream)
    elif bits == 6:
        _pack_six_bits(levels.view(np.uint32), stream)
    return stream, casts.finite(scales, scale_dtype), casts.finite(biases, scale_dtype)
