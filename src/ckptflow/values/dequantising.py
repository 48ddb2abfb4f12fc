"""The values of a quantised tensor. Every scheme is one formula, which `tensors.Dequantised` states."""

from functools import cache
from math import lcm
from typing import TYPE_CHECKING

import numpy as np

from ckptflow.containers.dtypes import DTYPES
from ckptflow.containers.stored import Stored, damaged
from ckptflow.encodings.bits import Array
from ckptflow.values import kernels
from ckptflow.values.indices import bounds, gather
from ckptflow.values.tensors import Dequantised, Packed, Tensor

if TYPE_CHECKING:
    from ckptflow.values.reading import Reader


def _small_floats(exponent_bits: int, mantissa_bits: int) -> Array:
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    fraction, bias = (exponent > 0) + mantissa / (1 << mantissa_bits), (1 << exponent_bits - 1) - 1
    sizes = np.ldexp(fraction, np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes])


@cache
def _named_levels(name: str) -> Array:
    codes = np.arange(256, dtype=np.uint8)
    tables = {
        "uint8": codes,
        "int8": codes.view(np.int8),
        "float4_e2m1": _small_floats(2, 1),
        "float8_e4m3fn": np.where(codes & 127 == 127, np.nan, _small_floats(4, 3)),
        "float8_e5m2": (codes.astype(np.uint16) << 8).view(np.float16),
        "float8_e8m0fnu": np.where(codes == 255, np.nan, np.ldexp(1.0, np.arange(256) - 127)),
    }
    return tables[name].astype(np.float32)


def _codes(reader: "Reader", packed: Packed, rows: range, columns: range) -> Array:
    streams, wanted = (columns, rows) if packed.transposed else (rows, columns)
    word_bits = 8 * DTYPES[packed.words.dtype].size
    run = lcm(word_bits, packed.bits)  # the fewest bits that are both whole words and whole codes
    first, stop = wanted.start * packed.bits // run, -(-wanted.stop * packed.bits // run)
    words = range(first * run // word_bits, min(stop * run // word_bits, packed.words.shape[-1]))
    codes = reader.bits(packed.words, streams, words).view(np.uint8)
    if packed.bits < 8:
        data, codes = codes, np.empty((len(streams), len(words) * word_bits // packed.bits), np.uint8)
        kernels.unpack(data, packed.bits, codes)
    if packed.order:
        codes = codes.reshape(len(streams), -1, len(packed.order)).take(packed.order, axis=2).reshape(codes.shape)
    codes = codes[:, wanted.start - first * run // packed.bits :][:, : len(wanted)]
    if not packed.transposed:
        return np.ascontiguousarray(codes)
    gather(codes.T, rows, columns, out := np.empty((len(rows), len(columns)), np.uint8))
    return out


def _row_tiles(tensor: Dequantised, rows: range) -> Array:
    """Each matrix of a stack has tiles of its own."""
    height = tensor.shape[-2]
    matrices, inner = np.divmod(np.arange(rows.start, rows.stop), height)
    tiles: Array = matrices * -(-height // tensor.tile[0]) + inner // tensor.tile[0]
    return tiles


def _column_tiles(reader: "Reader", tensor: Dequantised, columns: range) -> Array:
    if not tensor.groups:
        return np.arange(columns.start, columns.stop) // tensor.tile[1]
    groups = reader.bits(tensor.groups, columns, range(1))[:, 0]
    if groups.max() >= -(-tensor.shape[-1] // tensor.tile[1]):
        raise damaged(tensor.groups.path, "a g_idx names a group that has no scale")
    return groups


def dequantise(reader: "Reader", tensor: Dequantised, rows: range, columns: range, out: Array) -> None:
    row_tiles, column_tiles = _row_tiles(tensor, rows), _column_tiles(reader, tensor, columns)
    down, across = bounds(row_tiles), bounds(column_tiles)

    def by_tile(values: Tensor | float) -> Array:
        if isinstance(values, float):
            return np.full((len(down), len(across)), values, np.float32)
        return reader.floats(values, down, across)

    levels = reader.whole(tensor.levels)[:, 0] if isinstance(tensor.levels, Stored) else _named_levels(tensor.levels)
    codes, scales = _codes(reader, tensor.codes, rows, columns), by_tile(tensor.scales)
    places = (row_tiles - down.start).astype(np.uint32), (column_tiles - across.start).astype(np.uint32)
    if not tensor.zeros and tensor.biases is None:
        levels = levels - np.float32(tensor.zero_offset) if tensor.zero_offset else levels
        kernels.scale_levels(codes, levels, scales, *places, out)
        return
    zeros = by_tile(float(tensor.zero_offset))
    if tensor.zeros:
        zeros += levels[_codes(reader, tensor.zeros, down, across)]
    biases = by_tile(-0.0 if tensor.biases is None else tensor.biases)  # adding -0 changes no bit
    kernels.scale_shifted_levels(codes, levels, np.stack([zeros, scales, biases], axis=-1), *places, out)
