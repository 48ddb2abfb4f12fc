"""Reads ggml's blocks into levels and scales, as llama.cpp's dequantisers do."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float32

from ckptflow.containers.dtypes import DTYPES
from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.lanes import LANES, as_floats, load, store

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
MXFP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)  # doubled
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(float32)


class Groups(NamedTuple):
    """One row for each run of values that share a scale. A value is `level * step + offset`."""

    levels: Array
    steps: Array
    offsets: Array


class _Bits(NamedTuple):
    """A field whose bytes each hold `width` bits of several values, which lie `apart` from one another."""

    start: int
    width: int
    apart: int


_NO_BITS = _Bits(0, 0, 0)


@cache
def _places(count: int, low: _Bits, high: _Bits) -> Array:
    """For each 16 of a block's values: the byte and the bit at which their low bits start, and their high bits."""
    places = np.zeros((count // LANES, 4), np.int64)
    for column, (start, width, apart) in (0, low), (2, high):
        if width:
            stretch, within = np.divmod(np.arange(0, count, LANES), apart * 8 // width)
            places[:, column], places[:, column + 1] = start + stretch * apart + within % apart, within // apart * width
    return places


@kernel
def _join_bits(lows: Array, highs: Array, places: Array, widths: tuple[int, int], zero: int, levels: Array) -> None:
    low_mask, high_mask = (1 << widths[0]) - 1, (1 << widths[1]) - 1
    for block in range(len(lows)):
        for run in range(len(places)):
            low = load(lows, block * lows.shape[1] + places[run, 0]) >> places[run, 1] & low_mask
            high = load(highs, block * highs.shape[1] + places[run, 2]) >> places[run, 3] & high_mask
            store(levels, (block * len(places) + run) * LANES, (low | high << widths[0]) - zero)


@kernel
def _look_up(levels: Array, table: Array) -> None:
    for n in range(levels.size):
        levels[n] = table[levels[n] & 15]


@kernel
def _scale(groups: Groups, values: Array) -> None:
    size = groups.levels.shape[1]
    for group in range(len(groups.levels)):
        for i in range(group * size, (group + 1) * size, LANES):
            store(values, i, as_floats(load(groups.levels, i)) * groups.steps[group] + groups.offsets[group])


def _levels(blocks: Array, count: int, zero: int, low: _Bits, high: _Bits = _NO_BITS) -> Array:
    highs = blocks
    if high.apart == 1:  # one bit after another: give each a byte
        highs = np.unpackbits(blocks[:, high.start :][:, :4].ravel(), bitorder="little").reshape(-1, count)
        high = _Bits(0, 1, count)
    levels = np.empty(len(blocks) * count, np.int8)
    _join_bits(blocks, highs, _places(count, low, high), (low.width, high.width), zero, levels)
    return levels


def _from_table(blocks: Array, count: int, start: int, table: Array) -> Array:
    _look_up(levels := _levels(blocks, count, 0, _Bits(start, 4, 16)), table)
    return levels


def half_at(blocks: Array, byte: int) -> Array:
    """Each block's float16 there, as a column of float32."""
    return _HALVES.take(blocks.view(np.uint16)[:, byte // 2])[:, None]


def _groups(levels: Array, steps: Array, offsets: Array | None = None) -> Groups:
    offsets = np.zeros(steps.size, float32) if offsets is None else offsets.ravel()
    return Groups(levels.reshape(steps.size, -1), steps.ravel(), offsets)


def _q3_k(blocks: Array) -> Groups:
    lows, highs = blocks[:, 96:104], blocks[:, 104:108]
    codes = np.hstack([lows & 15, lows >> 4]) | np.hstack([highs >> shift & 3 for shift in (0, 2, 4, 6)]) << 4
    steps = half_at(blocks, 108) * (codes.view(np.int8) - 32)
    return _groups(_levels(blocks, 256, 4, _Bits(32, 2, 32), _Bits(0, 1, 32)), steps)


def _with_minimums(blocks: Array, levels: Array) -> Groups:
    """Six bits each: the first four scales and minimums lie whole, and lend their top bits to the last four."""
    words = blocks.view(np.uint32)
    codes = np.empty((2, len(blocks), 2), np.uint32)
    for kind in 0, 1:
        codes[kind, :, 0] = words[:, 1 + kind] & 0x3F3F_3F3F
        codes[kind, :, 1] = words[:, 3] >> 4 * kind & 0x0F0F_0F0F | words[:, 1 + kind] >> 2 & 0x3030_3030
    scales, minimums = codes.view(np.uint8)
    return _groups(levels, half_at(blocks, 0) * scales, -half_at(blocks, 2) * minimums)


def _iq4_xs(blocks: Array) -> Groups:
    number = np.arange(8)
    lows = blocks[:, 4 + number // 2] >> (number % 2 * 4).astype(np.uint8) & 15
    highs = blocks[:, 2 + number // 4] >> (number % 4 * 2).astype(np.uint8) & 3
    steps = half_at(blocks, 0) * ((lows | highs << 4).astype(np.int8) - 32)
    return _groups(_from_table(blocks, 256, 8, IQ4_LEVELS), steps)


def _mxfp4(blocks: Array) -> Groups:
    return _groups(_from_table(blocks, 32, 1, MXFP4_LEVELS), np.ldexp(float32(1), blocks[:, 0].astype(np.int32) - 128))


READERS: dict[str, Callable[[Array], Groups]] = {
    "q8_0": lambda b: _groups(_levels(b, 32, 0, _Bits(2, 8, 32)), half_at(b, 0)),
    "q4_0": lambda b: _groups(_levels(b, 32, 8, _Bits(2, 4, 16)), half_at(b, 0)),
    "q4_1": lambda b: _groups(_levels(b, 32, 0, _Bits(4, 4, 16)), half_at(b, 0), half_at(b, 2)),
    "q5_0": lambda b: _groups(_levels(b, 32, 16, _Bits(6, 4, 16), _Bits(2, 1, 1)), half_at(b, 0)),
    "q5_1": lambda b: _groups(_levels(b, 32, 0, _Bits(8, 4, 16), _Bits(4, 1, 1)), half_at(b, 0), half_at(b, 2)),
    "q3_k": _q3_k,
    "q4_k": lambda b: _with_minimums(b, _levels(b, 256, 0, _Bits(16, 4, 32))),
    "q5_k": lambda b: _with_minimums(b, _levels(b, 256, 0, _Bits(48, 4, 32), _Bits(16, 1, 32))),
    "q6_k": lambda b: _groups(
        _levels(b, 256, 32, _Bits(0, 4, 64), _Bits(128, 2, 32)), half_at(b, 208) * b[:, 192:208].view(np.int8)
    ),
    "iq4_nl": lambda b: _groups(_from_table(b, 32, 2, IQ4_LEVELS), half_at(b, 0)),
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
}


def as_blocks(rows: Array, dtype: str) -> Array:
    return np.ascontiguousarray(rows).reshape(-1, DTYPES[dtype].size)


@np.errstate(all="ignore")
def decode(rows: Array, dtype: str) -> Array:
    """Rows of bytes as rows of float32. The `gguf` package serves for the types that ckptflow never writes."""
    if dtype not in READERS:
        import gguf

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype.upper()])
    groups = READERS[dtype](as_blocks(rows, dtype))
    _scale(groups, values := np.empty(groups.levels.size, float32))
    return values.reshape(len(rows), -1)
