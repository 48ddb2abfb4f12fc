"""The types whose scales come from a search. It is not repeated: levels must fit the scales, and errors be small.

That judges any tool's file. ggml rounds a K-quant's values under the scales that it stores, so each must be the nearest
level. Other types are rounded under a scale that is not quite the stored one, and each has its own slack below.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float32

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.lanes import (
    LANES,
    any_lane,
    as_floats,
    clamped,
    filled,
    larger,
    largest,
    load,
    magnitude,
    rounded,
)
from ckptflow.verification.quantised.blocks import IQ4_LEVELS, MXFP4_LEVELS, Groups, half_at

_NOISE = 1e-5  # of float32 arithmetic, relative
_LOST_HALF = 2.0**-25  # what rounding to float16 may take from a scale, however small it is


class Limits(NamedTuple):
    """The errors are shares of the largest magnitude in the block."""

    levels: tuple[int, ...]
    largest_code: int  # a group's scale is a code times the block's
    error: float
    idle_error: float  # in a group whose scale is zero


LIMITS = {
    "q3_k": Limits(tuple(range(-4, 4)), 32, 0.6, 1 / 32),
    "q4_k": Limits(tuple(range(16)), 63, 0.3, 2.5 / 63),
    "q5_k": Limits(tuple(range(32)), 63, 0.15, 2.5 / 63),
    "q6_k": Limits(tuple(range(-32, 32)), 128, 0.1, 0.75 / 128),
    "iq4_xs": Limits(tuple(IQ4_LEVELS.tolist()), 32, 0.3, 1 / 32),
    "iq4_nl": Limits(tuple(IQ4_LEVELS.tolist()), 1, 0.3, 0),
    "mxfp4": Limits(tuple(sorted(set(MXFP4_LEVELS.tolist()))), 0, 0.26, 0),
    "q4_0": Limits(tuple(range(-8, 8)), 1, 0.3, 0),
    "q5_0": Limits(tuple(range(-16, 16)), 1, 0.15, 0),
    "q4_1": Limits(tuple(range(16)), 1, 0.3, 0.3),
    "q5_1": Limits(tuple(range(32)), 1, 0.15, 0.15),
}
_WEIGHTED_IDLE = 4  # an imatrix can halve one group's scale and add half to another's


class _Survey(NamedTuple):
    """For each block."""

    misses: Array  # whether any level is not the nearest of evenly spaced ones
    peaks: Array
    errors: Array
    idle_errors: Array


@kernel
def _survey(values: Array, groups: Groups, low: int, high: int, survey: _Survey) -> None:
    size = groups.levels.shape[1]
    count = len(groups.levels) // len(survey.peaks)
    for block in range(len(survey.peaks)):
        peak = error = idle_error = filled(0)
        misses = peak > 0
        for group in range(block * count, (block + 1) * count):
            step, offset = groups.steps[group], groups.offsets[group]
            for i in range(group * size, (group + 1) * size, LANES):
                x, level = load(values, i), as_floats(load(groups.levels, i))
                peak, distance = larger(peak, magnitude(x)), magnitude(level * step + offset - x)
                error = larger(error, distance)
                if step == 0:
                    idle_error = larger(idle_error, distance)
                else:
                    misses |= clamped(rounded((x - offset) / step), low, high) != level
        survey.misses[block], survey.peaks[block] = any_lane(misses), largest(peak)
        survey.errors[block], survey.idle_errors[block] = largest(error), largest(idle_error)


@cache
def _cells(levels: tuple[int, ...]) -> Array:
    """For each level, as an index that may be negative: from where to where it is the nearest."""
    cells, edges = np.zeros((256, 2)), np.convolve(levels, [0.5, 0.5], "valid")
    cells[list(levels)] = np.c_[[-np.inf, *edges], [*edges, np.inf]]
    return cells


@kernel
def _stretches(values: Array, groups: Groups, cells: Array, chosen: Array, bounds: Array) -> None:
    """For each chosen block, the factors by which its values could be stretched to make every level the nearest."""
    count = len(values) // len(bounds)
    for block in chosen:
        least, most = 0.0, np.inf
        for group in range(block * count, (block + 1) * count):
            step = np.float64(groups.steps[group])
            for i in range(values.shape[1] if step else 0):
                level, inverse = np.uint8(groups.levels[group, i]), step / values[group, i]
                first, second = cells[level, 0] * inverse, cells[level, 1] * inverse
                least, most = max(least, min(first, second)), min(most, max(first, second))
        bounds[block, 0], bounds[block, 1] = least * (1 - _NOISE), most * (1 + _NOISE)


def _stretch_bounds(values: Array, groups: Groups, limits: Limits, chosen: Array) -> tuple[Array, Array]:
    _stretches(values, groups, _cells(limits.levels), np.flatnonzero(chosen), bounds := np.ones((len(chosen), 2)))
    return bounds[chosen, 0], bounds[chosen, 1]


def _rounding_of(halves: Array) -> Array:
    """How far the number that was rounded to each float16 may lie from it."""
    return np.where(np.abs(halves) < 2.0**-14, _LOST_HALF, np.ldexp(1.0, np.frexp(halves)[1] - 12))


def _misses_in_table(values: Array, blocks: Array, groups: Groups, dtype: str) -> Array:
    """IQ4 is rounded under a scale before that becomes a float16: one such scale must make every level the nearest."""
    least, most = _stretch_bounds(values, groups, LIMITS[dtype], np.ones(len(blocks), bool))
    if dtype == "mxfp4":
        return ~((least <= 1) & (most >= 1))
    scales = np.abs(half_at(blocks, 0).ravel())
    slack = _rounding_of(scales) / scales
    fits: Array = np.maximum(least, 1 / (1 + slack)) <= np.minimum(most, 1 / (1 - slack))
    misses: Array = ~fits & (scales != 0)
    return misses


def _unexplained_symmetric(values: Array, groups: Groups, limits: Limits, chosen: Array) -> Array:
    """Under an imatrix the peak goes to one of 19 places, and the scale is then a weighted mean of value / level."""
    least, most = _stretch_bounds(values, groups, limits, chosen)
    x, levels, steps = values[chosen], groups.levels[chosen], groups.steps[chosen]
    tenths, middle = 10 * np.abs(x).max(axis=1) / np.abs(steps), -10 * limits.levels[0]
    has_place = np.ceil(np.maximum(least * tenths, middle - 9)) <= np.minimum(most * tenths, middle + 9)
    excess, slack = np.where(levels == 0, np.nan, x / levels - steps[:, None]), 1.1 * _rounding_of(steps)
    is_a_mean: Array = (np.fmin.reduce(excess, axis=1) <= slack) & (np.fmax.reduce(excess, axis=1) >= -slack)
    unexplained: Array = ~(has_place & is_a_mean)
    return unexplained


@kernel
def _lie_along_a_line(values: Array, levels: Array, top: int, answers: Array) -> None:
    """Whether some scale and offset make every level the nearest: each pair of values bounds the slope."""
    for block in range(len(values)):
        least, most = 0.0, np.inf
        for i in range(32):
            for j in range(32):
                low, high, gap = levels[block, i], levels[block, j], np.float64(values[block, j]) - values[block, i]
                if high > low:
                    least = max(least, (high - low - 1.001) / gap) if gap > 0 else np.inf
                if gap > 0 and low > 0 and high < top:  # the end levels also take whatever lies beyond them
                    most = min(most, (high - low + 1.001) / gap)
        answers[block] = least <= most and least < np.inf


def _unexplained_affine(values: Array, groups: Groups, limits: Limits, chosen: Array) -> Array:
    """Under an imatrix the stored line is a weighted fit to levels that another line gave, so it passes among them."""
    (x, levels, steps, offsets), top = (array[chosen] for array in (values, *groups)), limits.levels[-1]
    _lie_along_a_line(x, levels, top, has_line := np.empty(len(x), bool))
    residuals = np.where(levels == 0, np.nan, x - (levels * steps[:, None] + offsets[:, None]))
    slack = (x.max(axis=1) - x.min(axis=1, initial=0)) / top / 2 + top * _rounding_of(steps) + _rounding_of(offsets)
    is_aside = (np.fmin.reduce(residuals, axis=1) > slack) | (np.fmax.reduce(residuals, axis=1) < -slack)
    unexplained: Array = ~has_line | is_aside
    return unexplained


def _wrongly_dropped(values: Array, groups: Groups, dtype: str, rows: int, allowed: Array) -> Array:
    """For each group. ggml gives one the scale zero if an imatrix calls its columns worthless, which shows."""
    half, is_idle = -LIMITS[dtype].levels[0], groups.steps == 0
    is_dropped = is_idle & (np.abs(values - groups.offsets[:, None]).max(axis=1) > allowed)
    by_row = is_idle.reshape(rows, -1)
    in_other_rows = (np.roll(by_row, 1, axis=0) | np.roll(by_row, -1, axis=0)).ravel()
    if not half or dtype == "iq4_nl":  # one dominant column can flatten the fit
        is_explained = is_idle
    elif dtype == "iq4_xs":  # there too, and the values are then rounded as if they were zero
        is_explained = (groups.levels == 1).all(axis=1)
    else:  # the levels are still those from which the search starts, unless the whole block was blanked
        peaks = np.take_along_axis(values, np.abs(values).argmax(axis=1)[:, None], axis=1)
        is_explained = (np.rint(-half / peaks * values).clip(-half, half - 1) == groups.levels).all(axis=1)
        is_explained &= in_other_rows | (groups.levels == 0).any(axis=1)  # the columns that count have level 0
        is_explained |= (in_other_rows | (values == 0).any(axis=1)) & (groups.levels == -half).all(axis=1)
    wrong: Array = is_dropped & (~is_explained | by_row.all(axis=1).repeat(by_row.shape[1]))
    return wrong


def _misses(values: Array, blocks: Array, groups: Groups, dtype: str, not_nearest: Array) -> Array:
    """The blocks whose levels do not fit their scales."""
    if dtype.endswith("_k"):
        return not_nearest
    if dtype in ("iq4_nl", "iq4_xs", "mxfp4"):
        return _misses_in_table(values, blocks, groups, dtype)
    judge, wrong = _unexplained_symmetric if dtype.endswith("_0") else _unexplained_affine, not_nearest.copy()
    wrong[not_nearest] = judge(values, groups, LIMITS[dtype], not_nearest)
    return wrong


def wrong_blocks(values: Array, blocks: Array, groups: Groups, dtype: str, *, weighted: bool) -> Array:
    limits, rows, values = LIMITS[dtype], len(values), values.reshape(groups.levels.shape)
    survey = _Survey(np.empty(len(blocks), bool), *np.empty((3, len(blocks)), float32))
    _survey(values, groups, limits.levels[0], limits.levels[-1], survey)
    wrong = _misses(values, blocks, groups, dtype, survey.misses)
    if not (is_finite := np.isfinite(groups.steps + groups.offsets)).all():
        wrong |= ~is_finite.reshape(len(blocks), -1).all(axis=1)
    underflow = 2 * _LOST_HALF * limits.largest_code * (max(map(abs, limits.levels)) + 1) + 1e-37
    is_coarse = survey.errors > limits.error * survey.peaks + underflow
    allowed_idle = (
        limits.idle_error * (_WEIGHTED_IDLE if weighted and limits.levels[0] else 1) * survey.peaks + underflow
    )
    has_dropped = survey.idle_errors > allowed_idle
    if not weighted:
        return np.logical_or(wrong, is_coarse | has_dropped)
    if has_dropped.any():
        dropped = _wrongly_dropped(values, groups, dtype, rows, allowed_idle.repeat(len(values) // len(blocks)))
        wrong |= dropped.reshape(len(blocks), -1).any(axis=1)
    is_coarse &= ~has_dropped
    # An imatrix may sacrifice the lesser columns of many blocks, but only bad scales spoil nearly all.
    return wrong | is_coarse if is_coarse.mean() > 0.9 else wrong
