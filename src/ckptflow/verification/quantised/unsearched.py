"""Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1 without an imatrix. A formula gives their bytes, so they are compared bit for bit."""

import numpy as np
import torch
from numpy import float32

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.lanes import (
    LANES,
    any_lane,
    filled,
    larger,
    largest,
    load,
    magnitude,
    smaller,
    smallest,
    truncated,
    where,
)
from ckptflow.verification.quantised.blocks import Groups, half_at

UNSEARCHED = ("q8_0", "q4_0", "q5_0", "q4_1", "q5_1")


@kernel
def _extremes(values: Array, lows: Array, highs: Array) -> None:
    for block in range(len(values)):
        front, back = load(values, 32 * block), load(values, 32 * block + LANES)
        lows[block], highs[block] = smallest(smaller(front, back)), largest(larger(front, back))


@kernel
def _compare_rounded(values: Array, factors: Array, levels: Array, wrong: Array) -> None:
    """To the nearest, ties away from zero."""
    for block in range(len(values)):
        for i in range(32 * block, 32 * block + 32, LANES):
            x = load(values, i) * (factors[block] if np.isfinite(factors[block]) else float32(0))
            size = (truncated(magnitude(x) * 2) + 1) >> 1
            wrong[block] |= any_lane(where(x < 0, 0 - size, size) != load(levels, i))


@kernel
def _compare_truncated(
    values: Array, origins: Array, factors: Array, zero: int, top: int, levels: Array, wrong: Array
) -> None:
    """A factor that has overflowed gives the lowest level, as x86's conversion to an integer does in ggml."""
    for block in range(len(values)):
        for i in range(32 * block, 32 * block + 32, LANES):
            x = smaller((load(values, i) - origins[block]) * factors[block] + (zero + 0.5), top)
            expected = truncated(x if np.isfinite(factors[block]) else filled(0))
            wrong[block] |= any_lane(expected - zero != load(levels, i))


def _peaks(values: Array, lows: Array, highs: Array) -> Array:
    """The first value of the largest magnitude."""
    peaks, tied = np.where(-lows > highs, lows, highs), np.flatnonzero(-lows == highs)
    peaks[tied] = values[tied, np.abs(values[tied]).argmax(axis=1)]
    return peaks


def _as_half(values: Array) -> Array:
    return torch.from_numpy(values).half().numpy()


def wrong_blocks(values: Array, blocks: Array, groups: Groups, dtype: str) -> Array:
    values, bits = values.reshape(-1, 32), int(dtype[1])
    _extremes(values, lows := np.empty(len(values), float32), highs := np.empty(len(values), float32))
    zero, top, origins = 1 << bits - 1, (1 << bits) - 1, groups.offsets
    if dtype == "q8_0":
        scales = np.maximum(np.abs(lows), np.abs(highs)) / 127
    elif dtype.endswith("_0"):
        scales = _peaks(values, lows, highs) / -zero
    else:
        zero, origins, scales = 0, lows, np.abs(highs - lows) / top
    stored = blocks.view(np.uint16)[:, 0]
    wrong: Array = _as_half(scales).view(np.uint16) != stored
    factors = np.where(scales == 0, float32(0), 1 / scales)
    if dtype == "q8_0":
        _compare_rounded(values, factors, groups.levels, wrong)
        return wrong
    if zero:  # ggml gives every block of zeros the scale -0, and the gguf package only one that starts with +0
        wrong &= (lows != 0) | (highs != 0) | (stored != 0x8000)
    else:
        wrong |= _as_half(lows) != half_at(blocks, 2).ravel()
    _compare_truncated(values, origins, factors, zero, top, groups.levels, wrong)
    return wrong
