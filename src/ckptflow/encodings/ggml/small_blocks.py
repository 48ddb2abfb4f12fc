"""Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 values with one scale. They search for it only under an imatrix."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import float32

from ckptflow.encodings import casts
from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.ggml.packing import put_bits
from ckptflow.encodings.ggml.searches import Fit, fit_affine, fit_symmetric, new_fit, weigh
from ckptflow.encodings.lanes import (
    LANES,
    as_floats,
    helper,
    larger,
    largest,
    load,
    magnitude,
    smaller,
    smallest,
    store,
    where,
)

BLOCK = 32
_Q8_0 = np.dtype([("d", "<u2"), ("qs", "i1", 32)])
_ALMOST_HALF = float32(0.49999997)  # adding a half would round this very number up


@helper
def _first_of_size(groups: Array, block: int, size: float) -> float32:
    """Settles ties, and the sign of a zero, as a scan from the left does."""
    for value in groups[block]:
        if abs(value) == size:
            return float32(value)
    return float32(size)


@helper
def _extremes(groups: Array, block: int) -> tuple[float32, float32]:
    front, back = load(groups, block * BLOCK), load(groups, block * BLOCK + LANES)
    return smallest(smaller(front, back)), largest(larger(front, back))


@helper
def _inverse(scale: float32) -> float32:
    return float32(1) / scale if scale != 0 else float32(0)


@kernel
def _round_q8_0(groups: Array, scales: Array, out: Array) -> None:
    for block in range(len(groups)):
        front, back = load(groups, block * BLOCK), load(groups, block * BLOCK + LANES)
        scales[block] = largest(larger(magnitude(front), magnitude(back))) / float32(127)
    for block in range(len(groups)):
        factor = _inverse(scales[block])
        for i in range(0, BLOCK, LANES):
            x = load(groups, block * BLOCK + i) * (factor if np.isfinite(factor) else float32(0))
            store(out, block * (2 + BLOCK) + 2 + i, x + where(x < 0, -_ALMOST_HALF, _ALMOST_HALF))


def encode_q8_0(values: Array, _importance: Array | None) -> Array:
    groups, blocks = values.reshape(-1, BLOCK), np.empty(values.size // BLOCK, _Q8_0)
    _round_q8_0(groups, scales := np.empty(len(groups), float32), blocks.view(np.int8))
    blocks["d"] = casts.finite(scales, "float16")
    return blocks


@kernel
def _round_down(groups: Array, shift: float, top: int, fit: Fit) -> None:
    for block in range(len(groups)):
        factor = _inverse(fit.scales[block])
        for i in range(block * BLOCK, (block + 1) * BLOCK, LANES):
            level = (load(groups, i) - fit.minimums[block]) * factor + shift
            store(fit.levels, i, where(level < np.inf, smaller(larger(level, 0), top), 0))


@kernel
def _scale_to_peaks(groups: Array, half: int, fit: Fit) -> None:
    for block in range(len(groups)):
        low, high = _extremes(groups, block)
        peak = low if -low > high else high
        if -low == high:
            peak = _first_of_size(groups, block, high) if high else float32(0)
        fit.scales[block] = peak / float32(-half)


@kernel
def _scale_to_ranges(groups: Array, top: int, fit: Fit) -> None:
    for block in range(len(groups)):
        low, high = _extremes(groups, block)
        fit.minimums[block] = low if low else _first_of_size(groups, block, low)
        fit.scales[block] = abs(high - low) / float32(top)


def _packed(fit: Fit, bits: int, halves: dict[str, Array]) -> Array:
    fields = [(name, "<u2", ()) for name in halves] + [("qh", "u1", (4,))] * (bits == 5) + [("qs", "u1", (16,))]
    blocks = np.empty(len(fit.levels), fields)
    for name, values in halves.items():
        blocks[name] = casts.finite(values, "float16")
    put_bits(blocks, "qs", fit.levels, bits=4, run=16)
    if bits == 5:
        put_bits(blocks, "qh", fit.levels, bits=1, run=1, lowest=4)
    return blocks


def encode_symmetric(bits: int, values: Array, importance: Array | None) -> Array:
    """Q4_0 and Q5_0."""
    groups, half = values.reshape(-1, BLOCK), 1 << bits - 1
    if importance is None:
        _scale_to_peaks(groups, half, fit := new_fit(groups))
        _round_down(groups, half + 0.5, 2 * half - 1, fit)
    else:
        fit = fit_symmetric(groups, weigh(values, importance, BLOCK, values.shape[1], 1), bits)
    return _packed(fit, bits, {"d": fit.scales})


def encode_affine(bits: int, values: Array, importance: Array | None) -> Array:
    """Q4_1 and Q5_1."""
    groups, top = values.reshape(-1, BLOCK), (1 << bits) - 1
    if importance is None:
        _scale_to_ranges(groups, top, fit := new_fit(groups))
        _round_down(groups, 0.5, top, fit)
    else:
        fit = fit_affine(groups, weigh(values, importance, BLOCK, values.shape[1], 1), bits)
    return _packed(fit, bits, {"d": fit.scales, "m": fit.minimums})


@kernel
def _from_q8_0(blocks: Array, scales: Array, out: Array) -> None:
    for block in range(len(scales)):
        for i in range(0, BLOCK, LANES):
            store(out, block * BLOCK + i, as_floats(load(blocks, block * (2 + BLOCK) + 2 + i)) * scales[block])


@kernel
def _from_q4_0(blocks: Array, scales: Array, out: Array) -> None:
    for block in range(len(scales)):
        pairs = load(blocks, block * (2 + LANES) + 2)
        store(out, block * BLOCK, as_floats((pairs & 15) - 8) * scales[block])
        store(out, block * BLOCK + LANES, as_floats((pairs >> 4 & 15) - 8) * scales[block])


def _decode(unpack: Callable[[Array, Array, Array], None], size: int, rows: Array) -> Array:
    blocks = rows.view(np.int8).reshape(-1, size)
    scales = casts.widen(blocks.view(np.uint16)[:, 0], "float16")
    unpack(blocks, scales, out := np.empty(len(blocks) * BLOCK, float32))
    return out.reshape(len(rows), -1)


decode_q8_0 = partial(_decode, _from_q8_0, 2 + BLOCK)
decode_q4_0 = partial(_decode, _from_q4_0, 2 + LANES)
