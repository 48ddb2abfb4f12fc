"""torchtitan's models, which have Meta's names, under transformers' names."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.stored import Count
from ckptflow.errors import InputError
from ckptflow.records.documents import as_type
from ckptflow.values.tensors import Selected, Tensor

EMBEDDING = "tok_embeddings.weight"
_ENDS = {
    EMBEDDING: "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "lm_head.weight": "lm_head.weight",
}
_MODULES = {
    "attention_norm": "input_layernorm",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "moe.router.gate": "mlp.gate",
}
_EXPERTS = {"moe.experts.w1": "gate_proj", "moe.experts.w2": "down_proj", "moe.experts.w3": "up_proj"}
# Its LLaMA turns neighbouring pairs, as Meta's does, and its Qwen3 turns halves, as transformers does.
_IS_PAIRED = {"llama": True, "mistral": True, "qwen3": False, "qwen3_moe": False}
_BUFFERS = re.compile(r"freqs_cis|rope_cache|tokens_per_expert")


class _Config(msgspec.Struct):
    model_type: str
    hidden_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None


def _layer_tensors(config: _Config, module: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Nothing for a tensor that has no place in the config's model."""
    heads, size = config.num_attention_heads, config.head_dim or config.hidden_size // config.num_attention_heads
    groups = config.num_key_value_heads or heads
    head = ((2, 1), (size // 2, 2)) if _IS_PAIRED[config.model_type] else ((size, 1),)
    count = {"attention.wq": heads, "attention.wk": groups, "attention.wqkv": heads + 2 * groups}.get(module)
    if module in _MODULES:
        yield _MODULES[module], tensor
    elif module in _EXPERTS and len(tensor.shape) == 3:
        experts, rows, _ = tensor.shape
        for expert in range(experts):
            yield f"mlp.experts.{expert}.{_EXPERTS[module]}", Selected(tensor, expert * rows, ((rows, 1),))
    elif not count or tensor.shape != (count * size, config.hidden_size):
        return
    elif module == "attention.wqkv":  # each group's query heads, then its key head and its value head
        queries = heads // groups
        each_group = (groups, (queries + 2) * size)
        yield "self_attn.q_proj", Selected(tensor, 0, (each_group, (queries, size), *head))
        yield "self_attn.k_proj", Selected(tensor, queries * size, (each_group, *head))
        yield "self_attn.v_proj", Selected(tensor, (queries + 1) * size, (each_group, (size, 1)))
    else:
        yield f"self_attn.{module[-1]}_proj", Selected(tensor, 0, ((count, size), *head))


def renamed(config_path: Path, fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if str(fields.get("model_type")) not in _IS_PAIRED:
        raise InputError(
            f"{config_path}: model_type is {fields.get('model_type')}, and torchtitan's names can be read only for "
            f"{', '.join(_IS_PAIRED)}; export the checkpoint with torchtitan's convert_to_hf.py"
        )
    config, found = as_type(fields, _Config, config_path), dict[str, Tensor]()
    for name, tensor in tensors.items():
        match = re.fullmatch(r"layers\.(\d+)\.(.+?)(\.weight)?", name.replace("qkv_linear.", ""))
        if name in _ENDS:
            found[_ENDS[name]] = tensor
        elif match and (own := dict(_layer_tensors(config, match[2], tensor))):
            found |= {f"model.layers.{match[1]}.{module}.weight": part for module, part in own.items()}
        elif not _BUFFERS.search(name):
            raise InputError(
                f"{tensor.path}: {name} {list(tensor.shape)} has no place in the model that {config_path} describes; "
                "give the model that was trained as `base`"
            )
    return found
