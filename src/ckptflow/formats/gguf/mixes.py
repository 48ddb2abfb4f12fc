"""Which type each tensor of a quantised GGUF gets: `llama-quantize`'s default mixes, decided from names and keys."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any

from ckptflow.containers.dtypes import DTYPES
from ckptflow.plan.view import Shape

_BASE_TYPES = {"q3_k_m": "q3_k", "q4_k_s": "q4_k", "q4_k_m": "q4_k", "q5_k_s": "q5_k", "q5_k_m": "q5_k"}
_FALLBACKS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}
EMBEDDINGS, HEAD = ("token_embd.weight", "per_layer_token_embd.weight"), "output.weight"
_ALWAYS_FLOAT32 = re.compile(r"_norm\.weight|ffn_gate_inp\.weight|ssm_conv1d|shortconv\.conv\.weight|^position_embd\.")
_NEVER_QUANTISED = re.compile(r"altup|laurel|per_layer_model_proj")
_ATTENTION_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")


def needs_float32(name: str, shape: Shape) -> bool:
    """llama.cpp adds, multiplies and convolves by these in float32 only; and it never rounds a router."""
    return prod(shape[:-1]) == 1 or not name.endswith(".weight") or bool(_ALWAYS_FLOAT32.search(name))


def layer_of(name: str) -> int:
    """-1 outside the layers."""
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _deserves_more_bits(position: int, count: int) -> bool:
    """The first and last eighths, and every third between them."""
    return position < count // 8 or position >= 7 * count // 8 or (position - count // 8) % 3 == 2


def _fitting(dtype: str, columns: int) -> str:
    choices = dtype, _FALLBACKS.get(dtype, dtype), "float16"
    return next(choice for choice in choices if columns % DTYPES[choice].block == 0)


class Mix:
    def __init__(self, recipe: str, metadata: Mapping[str, Any], *, has_imatrix: bool) -> None:
        architecture = metadata["general.architecture"]

        def in_first_layer(key: str, default: int) -> int:
            value = metadata.get(f"{architecture}.{key}", default)
            return int(value[0] if isinstance(value, list | tuple) else value)

        heads = in_first_layer("attention.head_count", 0)
        kv_heads = in_first_layer("attention.head_count_kv", heads)
        self._recipe, self._base, self._has_imatrix = recipe, _BASE_TYPES.get(recipe, recipe), has_imatrix
        self._layers, self._experts = in_first_layer("block_count", 0), in_first_layer("expert_count", 0)
        self._heads_per_kv_head = heads // kv_heads if kv_heads else 0
        is_grouped_llama = architecture == "llama" and heads != kv_heads
        self._is_70b = self._layers == 80 and (architecture == "qwen2" or is_grouped_llama)

    def types(self, shapes: Mapping[str, Shape]) -> dict[str, str]:
        """For the tensors that may be quantised. One whose rows fit no block is float16."""
        names = sorted(shapes, key=lambda name: (layer_of(name), name))
        names = [name for name in names if not needs_float32(name, shapes[name]) and not _NEVER_QUANTISED.search(name)]
        values = [name for name in names if _ATTENTION_VALUES.search(name)]
        downs = [name for name in names if "ffn_down" in name]
        types = {name: self._other(name, is_tied=HEAD not in shapes) for name in names}
        types |= {name: self._attention_values(n, len(values)) for n, name in enumerate(values)}
        types |= {name: self._down(layer_of(name) if self._experts > 1 else n) for n, name in enumerate(downs)}
        return {name: _fitting(dtype, shapes[name][-1]) for name, dtype in types.items()}

    def _attention_values(self, position: int, count: int) -> str:
        dtype = self._base
        match self._recipe:
            case "q3_k_m":
                dtype = "q5_k" if position < 2 else "q4_k"
            case "iq4_xs" if self._heads_per_kv_head >= 4:
                dtype = "q5_k"
            case "q4_k_s" if position < 4:
                dtype = "q5_k"
            case "q4_k_m" | "q5_k_m" if _deserves_more_bits(position, count):
                dtype = "q6_k"
        return "q8_0" if self._experts == 8 else "q5_k" if self._is_70b and dtype == "q4_k" else dtype

    def _down(self, layer: int) -> str:
        is_early = layer < self._layers // 8
        match self._recipe:
            case "q3_k_m":
                return "q5_k" if layer < self._layers // 16 else "q4_k"
            case "q4_k_m" | "q5_k_m" if _deserves_more_bits(layer, self._layers):
                return "q6_k"
            case "q4_k_s" if is_early:
                return "q5_k"
            case "iq4_xs" if is_early and not self._has_imatrix:
                return "q5_k"
            case "q4_0" if is_early and self._has_imatrix:
                return "q4_1"
        return self._base

    def _other(self, name: str, *, is_tied: bool) -> str:
        if name == HEAD or (is_tied and name in EMBEDDINGS):
            return "q8_0" if self._base == "q8_0" else "q6_k"
        if "attn_k.weight" in name and self._experts == 8:
            return "q8_0"
        if "attn_output.weight" in name and self._experts == 8 and self._base in ("q3_k", "q4_k", "iq4_xs"):
            return "q5_k"
        if "attn_output.weight" in name and self._base == "q3_k":
            return "q4_k"
        return self._base
