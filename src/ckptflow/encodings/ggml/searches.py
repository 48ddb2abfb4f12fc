"""The searches for the scale that fits a group of values best.

Each lane works on its own group, so a kernel reads as the search for one. `groups` has one group in each row, and a
multiple of 16 rows.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.lanes import (
    LANES,
    Lanes,
    Tile,
    any_lane,
    as_floats,
    bits_of,
    clamped,
    filled,
    from_bits,
    gather,
    helper,
    larger,
    load,
    magnitude,
    new_tile,
    scatter,
    smaller,
    square_root,
    store,
    truncated,
    where,
)

NEGLIGIBLE = float32(1e-15)  # a group whose values are all below this is zero
_ROUNDER = float32(3 << 22)
_REFINEMENTS = 5


class Fit(NamedTuple):
    """For each group. A value is `level * scale + minimum`; a symmetric fit stores its levels from the lowest up."""

    levels: Array
    scales: Array
    minimums: Array
    weights: Array  # the sum of its values' weights


def new_fit(groups: Array) -> Fit:
    return Fit(np.empty(groups.shape, np.uint8), *np.zeros((3, len(groups)), float32))


@helper
def nearest(values: Lanes) -> Lanes:
    """Ties to even. Tiny rows give infinities here, and the bytes depend on these coming out as ggml's do."""
    return from_bits(bits_of(values + _ROUNDER) & 0x7F_FFFF | 0x4B00_0000) - _ROUNDER


def nearest_ints(values: Array) -> Array:
    """`nearest` for an array."""
    ints: Array = ((values + _ROUNDER).view(np.int32) & 0x7F_FFFF) - 0x40_0000
    return ints


def peaks_of(scales: Array) -> Array:
    """In each row, the first entry of the largest magnitude."""
    peaks: Array = scales[np.arange(len(scales)), np.abs(scales).argmax(axis=1)]
    return peaks


@helper
def read_tile(groups: Array, first: int, tile: Tile) -> Lanes:
    """Returns the first value of the largest magnitude."""
    size, peak = groups.shape[1], filled(0)
    for i in range(size):
        tile[i] = gather(groups, first * size + i, size)
        peak = where(magnitude(tile[i]) > magnitude(peak), tile[i], peak)
    return peak


@helper
def read_weights(weights: Array | None, first: int, x: Tile, size: int, w: Tile) -> Lanes:
    """Without any, a value weighs its square. Returns their sum."""
    total = filled(0)
    for i in range(size):
        if weights is None:
            w[i] = x[i] * x[i]
        else:
            w[i] = gather(weights, first * size + i, size)
        total += w[i]
    return total


@kernel
def _weigh(spans: Array, importance: Array, share: float, weights: Array) -> None:
    size, variances = spans.shape[1], np.empty(LANES, float32)
    for first in range(0, len(spans), LANES):
        squares = filled(0)
        for i in range(size):
            x = gather(spans, first * size + i, size)
            squares += x * x
        store(variances, 0, share * squares / size)
        for lane in range(LANES):
            start = (first + lane) * size
            column = start % importance.size
            for i in range(0, size, LANES):
                x = load(spans, start + i)
                store(weights, start + i, load(importance, column + i) * square_root(variances[lane] + x * x))


def weigh(values: Array, importance: Array | None, group: int, span: int, share: float) -> Array | None:
    """importance * sqrt(x² + share * the mean square of the `span` values around x), in rows of `group`."""
    if importance is None:
        return None
    _weigh(values.reshape(-1, span), importance, float(share), weights := np.empty_like(values))
    return weights.reshape(-1, group)


@kernel
def _fit_symmetric(groups: Array, weights: Array | None, half: int, reaches: Array, fit: Fit) -> None:
    size, x, w, wx = groups.shape[1], new_tile(), new_tile(), new_tile()
    for first in range(0, len(groups), LANES):
        peak = read_tile(groups, first, x)
        store(fit.weights, first, read_weights(weights, first, x, size, w))
        for i in range(size):
            wx[i] = w[i] * x[i]
        scale = best = chosen = filled(0)
        for trial in range(len(reaches)):
            factor = -reaches[trial] / peak
            products = squares = filled(0)
            for i in range(size):
                level = clamped(nearest(factor * x[i]), -half, half - 1)
                products += wx[i] * level
                squares += w[i] * level * level
            fitted = where(squares != 0, products / squares, 0)
            if trial == 0:
                scale, best, chosen = fitted, fitted * products, factor
            else:
                wins = (squares > 0) & (products * products > best * squares)
                scale, chosen = where(wins, fitted, scale), where(wins, factor, chosen)
                best = where(wins, fitted * products, best)
        is_zero = magnitude(peak) < NEGLIGIBLE
        store(fit.scales, first, where(is_zero, 0, scale))
        for i in range(size):
            level = clamped(nearest(chosen * x[i]), -half, half - 1) + half
            scatter(fit.levels, first * size + i, size, where(is_zero, 0, level))


def fit_symmetric(groups: Array, weights: Array | None, bits: int) -> Fit:
    """Maps the peak to 19 places around the lowest level, and fits a scale to each rounding by least squares."""
    half, steps = 1 << bits - 1, np.array([0, *range(-9, 0), *range(1, 10)], float32)
    _fit_symmetric(groups, weights, half, half + float32(0.1) * steps, fit := new_fit(groups))
    return fit


@helper
def _affine_error(x: Tile, w: Tile, levels: Tile, scale: Lanes, minimum: Lanes) -> Lanes:
    error = filled(0)
    for i in range(32):
        difference = scale * levels[i] + minimum - x[i]
        error += w[i] * (difference * difference)
    return error


@kernel
def _fit_affine(groups: Array, weights: Array | None, top: int, reaches: Array, fit: Fit) -> None:
    size, x, w, levels = groups.shape[1], new_tile(), new_tile(), new_tile()
    for first in range(0, len(groups), LANES):
        read_tile(groups, first, x)
        squares = read_weights(weights, first, x, size, w)
        if weights is None:
            for i in range(size):
                w[i] = square_root(squares / size) + magnitude(x[i])
        minimum, maximum, sum_w, sum_x = x[0], x[0], w[0], w[0] * x[0]
        for i in range(1, size):
            minimum, maximum = smaller(x[i], minimum), larger(x[i], maximum)
            sum_w += w[i]
            sum_x += w[i] * x[i]
        minimum = where(minimum > 0, 0, minimum)
        varies, origin, chosen = maximum != minimum, minimum, top / (maximum - minimum)
        for i in range(size):
            levels[i] = clamped(nearest(chosen * (x[i] - minimum)), 0, top)
        scale = 1 / chosen
        best = _affine_error(x, w, levels, scale, minimum)
        for reach in reaches:
            factor = reach / (maximum - minimum)
            sum_l = sum_ll = sum_lx = filled(0)
            for i in range(size):
                levels[i] = level = clamped(nearest(factor * (x[i] - minimum)), 0, top)
                weighted = w[i] * level
                sum_l += weighted
                sum_ll += weighted * level
                sum_lx += weighted * x[i]
            determinant = sum_w * sum_ll - sum_l * sum_l
            intercept = (sum_ll * sum_x - sum_l * sum_lx) / determinant
            slope = where(intercept > 0, sum_lx / sum_ll, (sum_w * sum_lx - sum_x * sum_l) / determinant)
            intercept = where(intercept > 0, 0, intercept)
            error = _affine_error(x, w, levels, slope, intercept)
            wins = varies & (determinant > 0) & (error < best)
            chosen, origin = where(wins, factor, chosen), where(wins, minimum, origin)
            best, scale, minimum = where(wins, error, best), where(wins, slope, scale), where(wins, intercept, minimum)
        store(fit.scales, first, where(varies, scale, 0))
        store(fit.minimums, first, minimum)
        store(fit.weights, first, sum_w)
        for i in range(size):
            level = clamped(nearest(chosen * (x[i] - origin)), 0, top)
            scatter(fit.levels, first * size + i, size, where(varies, level, 0))


def fit_affine(groups: Array, weights: Array | None, bits: int) -> Fit:
    """Spreads a group of 32 over about as many levels as there are, and fits a line to each rounding by least squares.

    Without weights, a value weighs its magnitude plus the group's root mean square.
    """
    start, step, count = (-0.9, 0.05, 37) if weights is not None else (-1, 0.1, 21) if bits == 4 else (-0.5, 0.1, 16)
    top = (1 << bits) - 1
    reaches = float32(start) + float32(step) * np.arange(count, dtype=float32) + top
    _fit_affine(groups, weights, top, reaches, fit := new_fit(groups))
    return fit


@helper
def _as_byte(level: Lanes) -> Lanes:
    """ggml keeps the levels of scales in unsigned bytes, where a negative one wraps."""
    return as_floats(truncated(level) & 0xFF)


@helper
def _refine(x: Tile, w: Tile, levels: Tile, size: int, low: float, high: int) -> Lanes:
    """Moves one level at a time while that improves the fit, and returns the scale. Unsigned levels have no `low`."""
    is_signed, products, squares = low > -np.inf, filled(0), filled(0)
    for i in range(size):
        products += w[i] * x[i] * levels[i]
        squares += w[i] * levels[i] * levels[i]
        levels[i] = levels[i] if is_signed else _as_byte(levels[i])
    for _ in range(_REFINEMENTS):
        moved = filled(0) > 0
        for i in range(size):
            other_products = products - w[i] * x[i] * levels[i]
            other_squares = squares - w[i] * levels[i] * levels[i]
            level = clamped(nearest(x[i] * other_squares / other_products), low, high)
            new_products = other_products + w[i] * x[i] * level
            new_squares = other_squares + w[i] * level * level
            wins = (other_products > 0) & ((new_squares if is_signed else other_squares) > 0) & (level != levels[i])
            wins &= new_products * new_products * squares > products * products * new_squares
            if any_lane(wins):  # rare, and the branch lets the processor start on the next value
                levels[i] = where(wins, level if is_signed else _as_byte(level), levels[i])
                products, squares = where(wins, new_products, products), where(wins, new_squares, squares)
                moved |= wins
        if not any_lane(moved):
            break
    return where(squares > 0, products / squares, 0)


@kernel
def _fit_three_bits(groups: Array, fit: Fit) -> None:
    size, x, w, levels = groups.shape[1], new_tile(), new_tile(), new_tile()
    for first in range(0, len(groups), LANES):
        peak = read_tile(groups, first, x)
        for i in range(size):
            w[i], levels[i] = x[i] * x[i], clamped(nearest(-4 / peak * x[i]), -4, 3)
        is_zero = magnitude(peak) < NEGLIGIBLE
        store(fit.scales, first, where(is_zero, 0, _refine(x, w, levels, size, -4.0, 3)))
        for i in range(size):
            scatter(fit.levels, first * size + i, size, where(is_zero, 0, levels[i] + 4))


def fit_three_bits(groups: Array) -> Fit:
    _fit_three_bits(groups, fit := new_fit(groups))
    return fit


@kernel
def _fit_unsigned(groups: Array, weights: Array, reaches: Array, fit: Fit) -> None:
    size, top, x, w, levels = groups.shape[1], 63, new_tile(), new_tile(), new_tile()
    for first in range(0, len(groups), LANES):
        read_tile(groups, first, x)
        read_tile(weights, first, w)
        maximum = best = chosen = filled(0)
        for i in range(size):
            maximum = larger(maximum, x[i])
        for trial in range(len(reaches)):
            factor, error = reaches[trial] / maximum, filled(0)
            for i in range(size):
                level = nearest(factor * x[i])
                difference = x[i] - 1 / factor * (smaller(level, top) if trial else _as_byte(level))
                error += w[i] * difference * difference
            if trial == 0:
                best, chosen = error, factor
            else:
                best, chosen = where(error < best, error, best), where(error < best, factor, chosen)
        for i in range(size):
            levels[i] = smaller(nearest(chosen * x[i]), top)
        is_zero = maximum < NEGLIGIBLE
        store(fit.scales, first, where(is_zero, 0, _refine(x, w, levels, size, -np.inf, top)))
        for i in range(size):
            scatter(fit.levels, first * size + i, size, where(is_zero, 0, levels[i]))


def fit_unsigned(groups: Array, weights: Array) -> Fit:
    """Six-bit levels for a block's own scales, or minimums."""
    steps = np.array([0, *range(-4, 0), *range(1, 5)], float32)
    _fit_unsigned(groups, weights, float32(0.1) * steps + 63, fit := new_fit(groups))
    return fit
