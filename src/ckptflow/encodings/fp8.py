"""compressed-tensors' FP8_DYNAMIC: e4m3 values, and for each row a scale that makes its largest magnitude 448."""

import numpy as np
from numpy import float32, uint32

from ckptflow.encodings import casts
from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel

_LARGEST = float32(448)
_SCALE_OF_ZEROS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}  # each dtype's epsilon


@kernel
def _to_e4m3(values: Array, out: Array) -> None:
    """To the nearest, ties to even, and no further than 448."""
    for n in range(values.size):
        bits = float32(values[n] + float32(0)).view(uint32)  # the library adds a zero point, so -0 becomes 0
        size = uint32(min(uint32(bits & 0x7FFF_FFFF), uint32(0x43E0_0000)))
        subnormal = uint32(float32(uint32(size).view(float32) + float32(2**14)).view(uint32) - 0x4680_0000)
        normal = uint32(uint32(size - 0x3C00_0000 + 0x7_FFFF + (size >> 20 & 1)) >> uint32(20))
        out[n] = (subnormal if size < uint32(0x3C80_0000) else normal) | bits >> 24 & 0x80


def encode(values: Array, scale_dtype: str) -> tuple[Array, Array]:
    """The library computes in the model's dtype, so each quotient is rounded to that before it is rounded to 8 bits."""
    peaks = np.maximum(values.max(axis=1), -values.min(axis=1))
    scales = casts.widen(casts.finite(peaks / _LARGEST, scale_dtype), scale_dtype)
    scales[scales == 0] = _SCALE_OF_ZEROS[scale_dtype]
    quotients = casts.widen(casts.narrow(values / scales[:, None], scale_dtype), scale_dtype)
    _to_e4m3(quotients.ravel(), codes := np.empty(values.size, np.uint8))
    return codes, casts.narrow(scales, scale_dtype)
