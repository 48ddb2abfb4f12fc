"""LitGPT, with the defaults of its `Config`."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Count
from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import (
    Opened,
    Opening,
    Reading,
    in_layers,
    llama3_rope,
    llama_type,
    read_settings,
    renamed,
    under_prefix,
)
from ckptflow.verification.training import open_litgpt_source
from ckptflow.verification.weight import Weights

_CONFIG = "model_config.yaml"
_LAYER = {
    "norm_1": "input_layernorm",
    "attn.qkv": "self_attn.qkv",
    "attn.norm_q": "self_attn.q_norm",
    "attn.norm_k": "self_attn.k_norm",
    "attn.proj": "self_attn.o_proj",
    "norm_2": "post_attention_layernorm",
    "mlp.fc_1": "mlp.gate_proj",
    "mlp.fc_2": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
}
_NAMES = in_layers("transformer.h", _LAYER) | {
    "transformer.wte": "model.embed_tokens",
    "transformer.ln_f": "model.norm",
    "lm_head": "lm_head",
}
_NOT_IN_A_LLAMA = (
    "parallel_residual shared_attention_norm post_attention_norm post_mlp_norm attention_scores_scalar rope_interleave "
    "attention_logit_softcapping final_logit_softcapping scale_embeddings lm_head_bias rope_local_base_freq n_expert "
    "rope_indices latent_attention"
)
_DEFAULTS = {
    "parallel_residual": True,
    "rotary_percentage": 0.25,
    "norm_class_name": "LayerNorm",
}
_IN_EVERY_LLAMA = {
    "rotary_percentage": 1,
    "norm_class_name": "RMSNorm",
    "norm_1": True,
    "norm_2": True,
    "norm_qk_type": "default",
}


class _Config(msgspec.Struct):
    name: str = ""
    block_size: Count = 4096
    n_layer: Count = 16
    n_embd: Count = 4096
    n_head: Count = 32
    n_query_groups: int = 0
    head_size: int = 0
    intermediate_size: int = 0
    vocab_size: Count = 50254
    padded_vocab_size: int = 0
    padding_multiple: Count = 512
    norm_eps: float = 1e-5
    mlp_class_name: str = "GptNeoxMLP"
    gelu_approximate: str = "none"
    norm_qk: bool = False
    bias: bool = True
    attn_bias: bool = False
    rope_base: float = 10000
    rope_condense_ratio: float = 1
    rope_adjustments: dict[str, float] = {}
    sliding_window_size: int = 0
    sliding_window_indices: list[int] = []

    def __post_init__(self) -> None:
        self.n_query_groups = self.n_query_groups or self.n_head
        self.head_size = self.head_size or self.n_embd // self.n_head


def with_qkv_apart(weights: Weights, queries: int, keys: int) -> Weights:
    """Each `qkv` as transformers' three projections, given the rows of Q and of K."""
    apart: Weights = {}
    for name, weight in weights.items():
        if ".self_attn.qkv." in name:
            parts = zip("qkv", shaping.split(weight, queries, keys, keys), strict=True)
            apart |= {name.replace(".qkv.", f".{letter}_proj."): part for letter, part in parts}
        else:
            apart[name] = weight
    return apart


def _rope(config: _Config) -> dict[str, Any]:
    adjust = config.rope_adjustments
    if "beta_fast" in adjust or "beta_slow" in adjust:
        raise MismatchError("LitGPT's yarn is not the yarn of any other format")
    if "low_freq_factor" not in adjust:
        return {"rope_type": "linear", "rope_theta": config.rope_base, "factor": float(adjust.get("factor", 1))}
    if missing := {"factor", "high_freq_factor", "original_max_seq_len"} - adjust.keys():
        raise MismatchError(f"rope_adjustments lacks {', '.join(sorted(missing))}")
    factor, low, high = (adjust[key] for key in ("factor", "low_freq_factor", "high_freq_factor"))
    return llama3_rope(config.rope_base, factor, low, high, int(adjust["original_max_seq_len"]))


def _model_type(config: _Config) -> dict[str, Any]:
    """The class of transformers that has these parts, but for the biases."""
    if not (config.norm_qk or config.sliding_window_size):
        return llama_type(config.n_embd, config.n_head)
    flags = config.sliding_window_indices or [1] * config.n_layer
    return {
        "model_type": "qwen3" if config.norm_qk else "qwen2",
        "layer_types": [
            "sliding_attention" if flag and config.sliding_window_size else "full_attention" for flag in flags
        ],
        "use_sliding_window": True,
        "sliding_window": config.sliding_window_size or None,
    }


def _set_biases(config: _Config, model: Any) -> None:
    """No class of transformers has every mix that LitGPT allows."""
    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear):
            is_biased = config.bias or (config.attn_bias and name.endswith((".q_proj", ".k_proj", ".v_proj")))
            bias = torch.nn.Parameter(torch.empty(module.out_features, device="meta"))
            module.register_parameter("bias", bias if is_biased else None)


def _activation(config: _Config) -> str:
    if config.mlp_class_name not in ("LLaMAMLP", "GemmaMLP"):
        raise MismatchError(f"{_CONFIG} is not a LLaMA's: see mlp_class_name")
    gelu = "gelu_new" if config.gelu_approximate == "tanh" else "gelu"
    return "silu" if config.mlp_class_name == "LLaMAMLP" else gelu


def _read(path: str, config: _Config, weights: Weights) -> Reading:
    stated = _DEFAULTS | read_mapping(Path(path))
    odd = [key for key in _NOT_IN_A_LLAMA.split() if stated.get(key)]
    odd += [key for key, value in _IN_EVERY_LLAMA.items() if stated.get(key, value) != value]
    if odd or "Gemma" in config.name:
        raise MismatchError(f"{_CONFIG} is not a LLaMA's: see {', '.join(odd) or 'name'}")
    size, multiple = config.head_size, config.padding_multiple
    weights = with_qkv_apart(renamed(weights, _NAMES), config.n_head * size, config.n_query_groups * size)
    fields = _model_type(config) | {
        "vocab_size": config.padded_vocab_size or -(-config.vocab_size // multiple) * multiple,
        "hidden_size": config.n_embd,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.n_query_groups,
        "head_dim": size,
        "max_position_embeddings": config.block_size,
        "hidden_act": _activation(config),
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": _rope(config),
    }
    condensed = {"": torch.full((size // 2,), config.rope_condense_ratio, dtype=torch.float64)}
    return Reading(fields, weights, condensed, partial(_set_biases, config))


def _regrouped(config: _Config, rows: torch.Tensor) -> torch.Tensor:
    """As LitGPT does on loading the older `attn.attn`, which holds Q, K and V group by group."""
    sizes = [count * config.head_size for count in (config.n_head // config.n_query_groups, 1, 1)]
    return torch.cat([part.flatten() for part in rows.view(config.n_query_groups, -1).split(sizes, dim=1)])


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    config = read_settings(path := checkpoint.configs[_CONFIG], _Config)
    weights = open_litgpt_source(checkpoint, opening.files.state_dict)
    weights = under_prefix(weights, "transformer.") if opening.is_source else weights
    for name in [name for name in weights if ".attn.attn." in name]:
        weights[name.replace("attn.attn", "attn.qkv")] = shaping.reordered(
            weights.pop(name), partial(_regrouped, config)
        )
    return Opened(weights, partial(_read, path, config))
