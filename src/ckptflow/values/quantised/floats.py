"""Schemes whose codes are small floats: FP8 and MXFP4."""

from collections.abc import Iterable

import msgspec

from ckptflow.containers.stored import Count, Stored
from ckptflow.values.quantised.entries import Entries, Tile
from ckptflow.values.tensors import Dequantised, Packed, Transposed

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
MXFP4_BLOCK = 32


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Count, Count] | None = None


def scaled_bytes(entries: Entries, name: str, dtypes: tuple[str, ...], choices: Iterable[Tile]) -> Dequantised:
    """A weight of one byte for each value, times `_scale_inv` or `_scale`: despite its name, neither divides."""
    codes = entries.take_matrix(name, dtypes)
    suffix = "_scale_inv" if f"{name}_scale_inv" in entries.left else "_scale"
    scales, tile = entries.take_scales(name + suffix, codes.shape, choices)
    scheme = "fp8" if codes.dtype in FLOAT8 else codes.dtype
    return Dequantised(scheme, entries.dtype, codes.shape, Packed(codes), codes.dtype, scales, tile)


def read_fp8(entries: Entries) -> None:
    block = entries.settings_as(_Fp8).weight_block_size
    for name in [name for name, tensor in entries.left.items() if tensor.dtype in FLOAT8]:
        entries.weights[name] = scaled_bytes(entries, name, FLOAT8, [block] if block else [])


def read_modelopt(entries: Entries) -> None:
    if (algorithm := entries.settings.get("quant_algo")) != "FP8":
        raise entries.unsupported(f"ModelOpt's {algorithm}")
    read_fp8(entries)


def mxfp4(dtype: str, shape: tuple[int, ...], words: Stored, exponents: Stored) -> Dequantised:
    scales = Dequantised("mxfp4", "float32", exponents.shape, Packed(exponents), "float8_e8m0fnu")
    return Dequantised("mxfp4", dtype, shape, Packed(words, 4), "float4_e2m1", scales, (1, MXFP4_BLOCK))


def read_mxfp4(entries: Entries) -> None:
    """gpt-oss's experts. In floats, transformers holds each one as [in, out]."""
    for name in entries.stems("_blocks"):
        blocks = entries.take(f"{name}_blocks", ["uint8"])
        if len(blocks.shape) != 4 or blocks.shape[-1] != MXFP4_BLOCK // 2 or not blocks.is_row_major:
            raise entries.misfit(name, f"its blocks are {list(blocks.shape)}")
        experts, rows, count, _ = blocks.shape
        exponents = entries.take(f"{name}_scales", ["uint8"], (experts, rows, count))
        words = blocks.strided((experts, rows, count * MXFP4_BLOCK // 2))
        entries.weights[name] = Transposed(mxfp4(entries.dtype, (experts, rows, count * MXFP4_BLOCK), words, exponents))
