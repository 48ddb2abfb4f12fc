"""Values as raw bits. numpy has no bfloat16, and the package that adds one takes most of a second to import."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckptflow.containers.dtypes import DTYPES, QUANTISED

Array = NDArray[Any]
Bits = TypeVar("Bits", Array, np.uint32)

_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000, "float64": 0x7FF0_0000_0000_0000}


def bits_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(np.uint8 if dtype in QUANTISED else f"<u{DTYPES[dtype].size}")


def all_finite(bits: Array, dtype: str) -> bool:
    if dtype not in _INFINITY or not bits.size:
        return True
    # The largest positive value is the signed maximum and the largest negative one the unsigned: no temporary array.
    sign = 1 << 8 * bits.itemsize - 1
    return int(bits.view(f"<i{bits.itemsize}").max()) < _INFINITY[dtype] and int(bits.max()) < _INFINITY[dtype] + sign


def bfloat16_of(bits: Bits) -> Bits:
    """Rounds a finite float32 to the nearest, ties to even."""
    return (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)


def _widen(bits: Array, dtype: str) -> Array:
    if dtype in QUANTISED:
        import gguf

        return gguf.dequantize(bits, gguf.GGMLQuantizationType[dtype.upper()])
    if dtype == "bfloat16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return bits.view(dtype).astype(np.float32, copy=False)


def _narrow(values: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return bfloat16_of(values.view(np.uint32)).astype(np.uint16)
    return values.astype(dtype, copy=False).view(bits_type(dtype))


class Codec(NamedTuple):
    """Every cast goes through float32, as torch's do. `widen` also decodes rows of whole quantised blocks."""

    widen: Callable[[Array, str], Array]
    narrow: Callable[[Array, str], Array]


LIBRARY_CODEC = Codec(_widen, _narrow)
