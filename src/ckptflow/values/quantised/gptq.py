"""GPTQ and AWQ, which store a weight's transpose as integers packed into int32, and AutoRound, which writes either."""

import re

import msgspec

from ckptflow.containers.stored import read_bytes
from ckptflow.values.quantised.entries import Entries, tiles
from ckptflow.values.tensors import Dequantised, Packed

_INT32 = ["int32"]
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # a word's nibbles hold outputs 0 2 4 6 1 3 5 7
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero less one
_AUTO_ROUND_ZERO_OFFSETS = {"auto_round:auto_gptq": 1, "auto_round": 0, "auto_round:gptqmodel": 0}
_WITHOUT_BIASES = re.compile(r"llama|mistral|mixtral|gemma\w*|phi3|qwen3\w*|qwen2(_moe)?")


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    desc_act: bool = False


def _group_size(entries: Entries, module: str, width: int, groups: int, stated: int) -> int:
    """A module may have a group size of its own, as it may have its own bits."""
    if stated > 0 and tiles(width, stated) == groups:
        return stated
    if width % groups:
        raise entries.misfit(module, f"{width} inputs do not make {groups} groups of {stated}")
    return width // groups


def _drop_empty_bias(entries: Entries, module: str) -> None:
    """AutoGPTQ gave every layer a bias, of zeros where the model has none."""
    config, bias = entries.config, entries.left.get(f"{module}.bias")
    model_type = str(config.get("model_type"))
    if not bias or not _WITHOUT_BIASES.fullmatch(model_type):
        return
    if "self_attn." not in module:
        belongs = config.get("mlp_bias")
    else:
        belongs = not module.endswith("o_proj") if model_type.startswith("qwen2") else config.get("attention_bias")
    if not belongs and "vis" not in module and not any(read_bytes(bias)):
        del entries.left[f"{module}.bias"]


def _read(entries: Entries, scheme: str, zero_offset: int = 0) -> None:
    settings = entries.settings_as(_Settings)
    for module in entries.stems(".qweight"):
        words, zeros = (entries.take_matrix(f"{module}.{part}", _INT32) for part in ("qweight", "qzeros"))
        scales = entries.take_matrix(f"{module}.scales")
        groups, height = scales.shape[-2:]
        bits = settings.bits if tiles(height * settings.bits, 32) == zeros.shape[1] else 32 * zeros.shape[1] // height
        packed_height = tiles(height * bits, 32)
        if (
            bits not in ((4,) if scheme == "awq" else range(2, 9))
            or zeros.shape != (groups, packed_height)
            or words.shape[1:] != (packed_height if scheme == "awq" else height,)
        ):
            raise entries.misfit(module, f"{list(words.shape)} with zeros {list(zeros.shape)} is no {scheme} layout")
        if scheme == "awq":
            width, codes = words.shape[0], Packed(words, bits, transposed=True, order=_AWQ_ORDER)
        else:
            width, codes = words.shape[0] * 32 // bits, Packed(words.transposed(), bits)
        has_order = settings.desc_act or f"{module}.g_idx" in entries.left
        weight = Dequantised(
            scheme,
            entries.dtype,
            (height, width),
            codes,
            "uint8",
            scales.transposed(),
            (1, _group_size(entries, module, width, groups, settings.group_size)),
            Packed(zeros, bits, transposed=True, order=codes.order),
            zero_offset,
            groups=entries.take(f"{module}.g_idx", ["int32", "int64"], [width]) if has_order else None,
        )
        entries.add_linear(f"{module}.weight", weight)
        _drop_empty_bias(entries, module)


def read_gptq(entries: Entries) -> None:
    settings = entries.settings
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in _ZERO_OFFSETS or settings.get("is_marlin_format"):
        raise entries.unsupported(f"GPTQ in the {'marlin' if layout in _ZERO_OFFSETS else layout} format")
    if extras := [key for key in ("adapter", "rotation") if settings.get(key)]:
        raise entries.unsupported(f"GPTQ with its option `{extras[0]}`")
    _read(entries, "gptq", _ZERO_OFFSETS[layout])


def read_awq(entries: Entries) -> None:
    layout = str(entries.settings.get("version") or entries.settings.get("format") or "gemm").lower()
    if layout != "gemm" or entries.settings.get("backend") == "llm-awq":
        raise entries.unsupported(f"AWQ in the {'llm-awq' if layout == 'gemm' else layout} format")
    if entries.stems(".act.scales"):
        raise entries.unsupported("AWQ that rescales the output of an activation function")
    _read(entries, "awq")


def read_auto_round(entries: Entries) -> None:
    layout = str(entries.settings.get("packing_format") or "auto_round:auto_gptq")
    if (kind := entries.settings.get("data_type", "int")) != "int" or entries.settings.get("rotation_config"):
        raise entries.unsupported(f"AutoRound's {'rotations' if kind == 'int' else kind}")
    if layout == "auto_round:auto_awq":
        _read(entries, "awq")
    elif layout in _AUTO_ROUND_ZERO_OFFSETS:
        _read(entries, "gptq", _AUTO_ROUND_ZERO_OFFSETS[layout])
    else:
        raise entries.unsupported(f"AutoRound in the {layout} format")
