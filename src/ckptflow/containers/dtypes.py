"""The element types, and what each container calls them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple


class DType(NamedTuple):
    size: int  # bytes in a block
    safetensors: str | None = None
    torch_storage: str | None = None
    ggml: int | None = None
    block: int = 1  # values in a block


DTYPES = {
    "float64": DType(8, "F64", "DoubleStorage"),
    "float32": DType(4, "F32", "FloatStorage", ggml=0),
    "float16": DType(2, "F16", "HalfStorage", ggml=1),
    "bfloat16": DType(2, "BF16", "BFloat16Storage", ggml=30),
    "q8_0": DType(34, ggml=8, block=32),
    "q4_0": DType(18, ggml=2, block=32),
    "q4_1": DType(20, ggml=3, block=32),
    "q5_0": DType(22, ggml=6, block=32),
    "q5_1": DType(24, ggml=7, block=32),
    "q2_k": DType(84, ggml=10, block=256),
    "q3_k": DType(110, ggml=11, block=256),
    "q4_k": DType(144, ggml=12, block=256),
    "q5_k": DType(176, ggml=13, block=256),
    "q6_k": DType(210, ggml=14, block=256),
    "iq1_s": DType(50, ggml=19, block=256),
    "iq1_m": DType(56, ggml=29, block=256),
    "iq2_xxs": DType(66, ggml=16, block=256),
    "iq2_xs": DType(74, ggml=17, block=256),
    "iq2_s": DType(82, ggml=22, block=256),
    "iq3_xxs": DType(98, ggml=18, block=256),
    "iq3_s": DType(110, ggml=21, block=256),
    "iq4_nl": DType(18, ggml=20, block=32),
    "iq4_xs": DType(136, ggml=23, block=256),
    "tq1_0": DType(54, ggml=34, block=256),
    "tq2_0": DType(66, ggml=35, block=256),
    "mxfp4": DType(17, ggml=39, block=32),
    "nvfp4": DType(36, ggml=40, block=64),
    "int64": DType(8, "I64", "LongStorage"),
    "int32": DType(4, "I32", "IntStorage"),
    "int16": DType(2, "I16", "ShortStorage"),
    "int8": DType(1, "I8", "CharStorage"),
    "uint64": DType(8, "U64"),
    "uint32": DType(4, "U32"),
    "uint16": DType(2, "U16"),
    "uint8": DType(1, "U8", "ByteStorage"),
    "bool": DType(1, "BOOL", "BoolStorage"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e8m0fnu": DType(1, "F8_E8M0"),
}
FLOATS = ("float32", "float16", "bfloat16")
QUANTISED = tuple(name for name, dtype in DTYPES.items() if dtype.block > 1)  # ggml's types of tensor
REAL = (*FLOATS, "float64", *QUANTISED)
# What a user can ask for. Each is a recipe that gives different tensors different types.
IMATRIX_RECIPES = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "iq4_xs", "q4_0", "q3_k_m")
GGUF_RECIPES = ("q8_0", *IMATRIX_RECIPES)


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    return prod(shape) // DTYPES[dtype].block * DTYPES[dtype].size
