"""Compiled casts and quantisers: the same bits as `LIBRARY_CODEC`, ten times as fast once they have loaded."""

from typing import Any

import numpy as np
from numba import njit
from numpy import float32, int32, uint32

from ckptflow.dtypes import DTYPES
from ckptflow.engine.values import LIBRARY_CODEC, Array, Codec, bfloat16_of, bits_type

_kernel = njit(nogil=True, cache=True, error_model="numpy")
_bfloat16_of: Any = _kernel(bfloat16_of)
_BLOCK = 32


@_kernel
def _float16_of(value: float32) -> uint32:
    """In integers, because numba has no float16 on a CPU. Without branches, so that loops vectorise."""
    bits = float32(value).view(uint32)
    size = uint32(bits & 0x7FFF_FFFF)
    subnormal = uint32(float32(uint32(size).view(float32) + float32(0.5)).view(uint32) - 0x3F00_0000)
    normal = uint32(size - 0x3800_0000 + 0xFFF + (size >> 13 & 1)) >> uint32(13)
    rounded = subnormal if size < uint32(0x3880_0000) else uint32(normal)
    return uint32(min(rounded, uint32(0x7C00)) | uint32(bits >> 16 & 0x8000))


@_kernel
def _from_float16(bits: Array, out: Array) -> None:
    for n in range(bits.size):
        size = uint32((bits[n] & 0x7FFF) << 13)
        subnormal = float32(uint32(size + 0x3880_0000).view(float32) - float32(2**-14)).view(uint32)
        other = uint32(size + (0x3800_0000 if size < uint32(0x0F80_0000) else 0x7000_0000))
        found = subnormal if size < uint32(0x0080_0000) else other
        out[n] = uint32(found | uint32((bits[n] & 0x8000) << 16)).view(float32)


@_kernel
def _from_bfloat16(bits: Array, out: Array) -> None:
    for n in range(bits.size):
        out[n] = uint32(bits[n] << 16).view(float32)


@_kernel
def _to_float16(values: Array, out: Array) -> None:
    for n in range(values.size):
        out[n] = _float16_of(values[n])


@_kernel
def _to_bfloat16(values: Array, out: Array) -> None:
    for n in range(values.size):
        out[n] = _bfloat16_of(float32(values[n]).view(uint32))


@_kernel
def _put_scale(scale: float32, out: Array, at: int) -> float32:
    """Stores a block's scale, and returns what to multiply its values by."""
    half = _float16_of(scale)
    out[at], out[at + 1] = half & 0xFF, half >> 8
    return float32(1) / scale if scale != 0 else float32(0)


@_kernel
def _to_q8_0(values: Array, out: Array) -> None:
    bits = values.view(int32)
    for block in range(values.size // _BLOCK):
        first, at, largest = block * _BLOCK, block * 34, int32(0)
        for n in range(_BLOCK):
            largest = max(largest, int32(bits[np.uint64(first + n)] & 0x7FFF_FFFF))
        factor = _put_scale(int32(largest).view(float32) / float32(127), out, at)
        factor = factor if np.isfinite(factor) else float32(0)
        for n in range(_BLOCK):
            value = values[np.uint64(first + n)] * factor
            # Just under a half, since adding a half would round 0.49999997 up.
            out[np.uint64(at + 2 + n)] = int32(value + np.copysign(float32(0.49999997), value))


@_kernel
def _to_q4_0(values: Array, out: Array) -> None:
    bits = values.view(int32)
    for block in range(values.size // _BLOCK):
        first, at, best = block * _BLOCK, block * 18, 0
        for n in range(_BLOCK):  # the largest magnitude, and on ties the first
            best = max(best, (bits[np.uint64(first + n)] & 0x7FFF_FFFF) << 5 | 31 - n)
        factor = _put_scale(values[first + 31 - (best & 31)] / float32(-8), out, at)
        factor, shift = (factor, float32(8.5)) if np.isfinite(factor) else (float32(0), float32(0))
        for n in range(_BLOCK // 2):
            low = min(int32(15), int32(values[np.uint64(first + n)] * factor + shift))
            high = min(int32(15), int32(values[np.uint64(first + 16 + n)] * factor + shift))
            out[np.uint64(at + 2 + n)] = low | high << 4


_WIDEN = {"float16": _from_float16, "bfloat16": _from_bfloat16}
_NARROW = {"float16": _to_float16, "bfloat16": _to_bfloat16, "q8_0": _to_q8_0, "q4_0": _to_q4_0}


def _widen(bits: Array, dtype: str) -> Array:
    if dtype not in _WIDEN:
        return LIBRARY_CODEC.widen(bits, dtype)
    out = np.empty(bits.shape, float32)
    _WIDEN[dtype](bits.ravel(), out.ravel())
    return out


def _narrow(values: Array, dtype: str) -> Array:
    if dtype not in _NARROW:
        return LIBRARY_CODEC.narrow(values, dtype)
    kind, stored_as = DTYPES[dtype], bits_type(dtype)
    out = np.empty((len(values), values.shape[1] // kind.block * kind.size // stored_as.itemsize), stored_as)
    _NARROW[dtype](values.ravel(), out.ravel())
    return out


COMPILED_CODEC = Codec(_widen, _narrow)
