"""Compiled casts: the same bits as `LIBRARY_CODEC`, several times as fast once they have loaded."""

import numpy as np
from numpy import float32, uint32

from ckptflow.encodings.bits import LIBRARY_CODEC, Array, all_finite, bfloat16_of, bits_type
from ckptflow.encodings.compiler import kernel

_bfloat16_of = kernel(bfloat16_of)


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


_WIDEN = {"float16": _from_float16, "bfloat16": _from_bfloat16}
_NARROW = {"float16": _to_float16, "bfloat16": _to_bfloat16}


def widen(bits: Array, dtype: str) -> Array:
    if dtype not in _WIDEN:
        return LIBRARY_CODEC.widen(bits, dtype)
    _WIDEN[dtype](bits.ravel(), out := np.empty(bits.size, float32))
    return out.reshape(bits.shape)


def narrow(values: Array, dtype: str) -> Array:
    if dtype not in _NARROW:
        return LIBRARY_CODEC.narrow(values, dtype)
    _NARROW[dtype](values.ravel(), out := np.empty(values.size, bits_type(dtype)))
    return out.reshape(values.shape)


def finite(values: Array, dtype: str) -> Array:
    """The bits of scales in the type that stores them, which they must fit."""
    if not all_finite(bits := narrow(values, dtype), dtype):
        raise OverflowError(dtype)
    return bits
