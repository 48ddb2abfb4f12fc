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
    "int64": DType(8, "I64", "LongStorage"),
    "int32": DType(4, "I32", "IntStorage"),
    "int16": DType(2, "I16", "ShortStorage"),
    "int8": DType(1, "I8", "CharStorage"),
    "uint64": DType(8, "U64"),
    "uint32": DType(4, "U32"),
    "uint16": DType(2, "U16"),
    "uint8": DType(1, "U8", "ByteStorage"),
    "bool": DType(1, "BOOL", "BoolStorage"),
    # Known only so that a quantised source is refused by name.
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
}
FLOATS = ("float32", "float16", "bfloat16")
QUANTISED = ("q8_0", "q4_0")
REAL = (*FLOATS, "float64", *QUANTISED)


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    return prod(shape) // DTYPES[dtype].block * DTYPES[dtype].size
