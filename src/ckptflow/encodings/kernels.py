"""Compiled casts and quantisers: the same bits as `LIBRARY_CODEC`, several times as fast once they have loaded."""

from typing import Any

import numpy as np
from numpy import float32, int32, uint32

from ckptflow.containers.dtypes import DTYPES, QUANTISED
from ckptflow.encodings.bits import LIBRARY_CODEC, Array, Codec, bfloat16_of, bits_type
from ckptflow.encodings.compiler import kernel

_bfloat16_of: Any = kernel(bfloat16_of)


@kernel
def _float16_of(value: float32) -> uint32:
    """In integers, because numba has no float16 on a CPU. Without branches, so that loops vectorise."""
    bits = float32(value).view(uint32)
    size = uint32(bits & 0x7FFF_FFFF)
    subnormal = uint32(float32(uint32(size).view(float32) + float32(0.5)).view(uint32) - 0x3F00_0000)
    normal = uint32(size - 0x3800_0000 + 0xFFF + (size >> 13 & 1)) >> uint32(13)
    rounded = subnormal if size < uint32(0x3880_0000) else uint32(normal)
    return uint32(min(rounded, uint32(0x7C00)) | uint32(bits >> 16 & 0x8000))


@kernel
def _from_float16(bits: Array, out: Array) -> None:
    for n in range(bits.size):
        size = uint32((bits[n] & 0x7FFF) << 13)
        subnormal = float32(uint32(size + 0x3880_0000).view(float32) - float32(2**-14)).view(uint32)
        other = uint32(size + (0x3800_0000 if size < uint32(0x0F80_0000) else 0x7000_0000))
        found = subnormal if size < uint32(0x0080_0000) else other
        out[n] = uint32(found | uint32((bits[n] & 0x8000) << 16)).view(float32)


@kernel
def _from_bfloat16(bits: Array, out: Array) -> None:
    for n in range(bits.size):
        out[n] = uint32(bits[n] << 16).view(float32)


@kernel
def _to_float16(values: Array, out: Array) -> None:
    for n in range(values.size):
        out[n] = _float16_of(values[n])


@kernel
def _to_bfloat16(values: Array, out: Array) -> None:
    for n in range(values.size):
        out[n] = _bfloat16_of(float32(values[n]).view(uint32))


@kernel
def _put_scale(scale: float32, out: Array, block: int) -> float32:
    """Stores a block's scale, and returns what to multiply its values by."""
    half = _float16_of(scale)
    out[block, 0], out[block, 1] = half & 0xFF, half >> 8
    return float32(1) / scale if scale != 0 else float32(0)


# The quantisers take one block a row. A constant 32 would make the compiler unroll their loops and not vectorise them.


@kernel
def _to_q8_0(values: Array, out: Array) -> None:
    bits, size = values.view(int32), values.shape[1]
    for block in range(len(values)):
        largest = int32(0)
        for n in range(size):
            largest = int32(max(largest, int32(bits[block, n] & 0x7FFF_FFFF)))
        factor = _put_scale(int32(largest).view(float32) / float32(127), out, block)
        factor = factor if np.isfinite(factor) else float32(0)
        for n in range(size):
            value = values[block, n] * factor
            # Just under a half, since adding a half would round 0.49999997 up.
            out[block, n + 2] = int32(value + np.copysign(float32(0.49999997), value))


@kernel
def _to_q4_0(values: Array, out: Array) -> None:
    bits, size = values.view(int32), values.shape[1]
    levels = np.empty(size, np.uint8)
    for block in range(len(values)):
        best = 0
        for n in range(size):  # the largest magnitude, and on ties the first
            best = max(best, (bits[block, n] & 0x7FFF_FFFF) << 5 | 31 - n)
        factor = _put_scale(values[block, 31 - (best & 31)] / float32(-8), out, block)
        factor, shift = (factor, float32(8.5)) if np.isfinite(factor) else (float32(0), float32(0))
        for n in range(size):
            levels[n] = int32(min(float32(15), values[block, n] * factor + shift))
        for n in range(size // 2):
            out[block, n + 2] = levels[n] | levels[n + 16] << 4


@kernel
def _from_q8_0(blocks: Array, scales: Array, out: Array) -> None:
    for block in range(len(out)):
        scale = scales[block]
        for n in range(out.shape[1]):
            out[block, n] = scale * float32(np.int8(blocks[block, n + 2]))


@kernel
def _from_q4_0(blocks: Array, scales: Array, out: Array) -> None:
    for block in range(len(out)):
        scale = scales[block]
        for n in range(out.shape[1] // 2):
            out[block, n] = scale * float32(int32(blocks[block, n + 2] & 15) - int32(8))
            out[block, n + 16] = scale * float32(int32(blocks[block, n + 2] >> 4) - int32(8))


_WIDEN: dict[str, Any] = {"float16": _from_float16, "bfloat16": _from_bfloat16, "q8_0": _from_q8_0, "q4_0": _from_q4_0}
_NARROW = {"float16": _to_float16, "bfloat16": _to_bfloat16, "q8_0": _to_q8_0, "q4_0": _to_q4_0}


def _widen(bits: Array, dtype: str) -> Array:
    if dtype not in _WIDEN:
        return LIBRARY_CODEC.widen(bits, dtype)
    kind = DTYPES[dtype]
    out = np.empty(bits.nbytes // kind.size * kind.block, float32)
    if dtype in QUANTISED:
        blocks = bits.reshape(-1, kind.size)
        scales = _widen(blocks.view(np.uint16)[:, 0], "float16").ravel()
        _WIDEN[dtype](blocks, scales, out.reshape(-1, kind.block))
    else:
        _WIDEN[dtype](bits.ravel(), out)
    return out.reshape(len(bits), -1)


def _narrow(values: Array, dtype: str) -> Array:
    if dtype not in _NARROW:
        return LIBRARY_CODEC.narrow(values, dtype)
    kind = DTYPES[dtype]
    if dtype in QUANTISED:
        blocks = values.reshape(-1, kind.block)
        _NARROW[dtype](blocks, out := np.empty((len(blocks), kind.size), np.uint8))
    else:
        _NARROW[dtype](values.ravel(), out := np.empty(values.size, bits_type(dtype)))
    return out.reshape(len(values), -1)


COMPILED_CODEC = Codec(_widen, _narrow)
