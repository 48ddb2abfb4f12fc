"""Every encoding by its name. Importing this loads numba."""

from collections.abc import Sequence

from ckptflow.encodings import affine, casts, fp8, ggml
from ckptflow.encodings.bits import Array, Codec
from ckptflow.encodings.entries import AFFINE_BITS, FP8


def encode(values: Array, dtype: str, scale_dtype: str = "float32", importance: Array | None = None) -> Sequence[Array]:
    """Rows of finite float32, quantised: their share of each entry. Raises OverflowError if a scale does not fit."""
    if dtype == FP8:
        return fp8.encode(values, scale_dtype)
    if dtype in AFFINE_BITS:
        return affine.encode(values, AFFINE_BITS[dtype], scale_dtype)
    return [ggml.encode(values, dtype, importance)]


def _widen(bits: Array, dtype: str) -> Array:
    return ggml.DECODERS[dtype](bits) if dtype in ggml.DECODERS else casts.widen(bits, dtype)


COMPILED_CODEC = Codec(_widen, casts.narrow)
