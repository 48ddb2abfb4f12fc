"""LitGPT has one model with many switches. These are the classes of transformers that compute some of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import (
    Reading,
    changed,
    in_layers,
    llama3_rope,
    llama_type,
    renamed,
    required,
)
from ckptflow.verification.readings.litgpt.config import CONFIG, Config
from ckptflow.verification.weight import Weights

_ENDS = {"transformer.wte": "model.embed_tokens", "transformer.ln_f": "model.norm", "lm_head": "lm_head"}
_MLP = {"fc_1": "gate_proj", "fc_2": "up_proj", "proj": "down_proj"}
_LAYER = {
    "norm_1": "input_layernorm",
    "attn.qkv": "self_attn.qkv",
    "attn.norm_q": "self_attn.q_norm",
    "attn.norm_k": "self_attn.k_norm",
    "attn.proj": "self_attn.o_proj",
    "norm_2": "post_attention_layernorm",
    **{f"mlp.{old}": f"mlp.{new}" for old, new in _MLP.items()},
}
_POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_mlp_norm": "post_feedforward_layernorm"}
_NEOX_ENDS = {
    "transformer.wte": "gpt_neox.embed_in",
    "transformer.ln_f": "gpt_neox.final_layer_norm",
    "lm_head": "embed_out",
}
_NEOX_LAYER = {
    "norm_1": "input_layernorm",
    "attn.qkv": "attention.query_key_value",
    "attn.proj": "attention.dense",
    "norm_2": "post_attention_layernorm",
    "mlp.fc": "mlp.dense_h_to_4h",
    "mlp.proj": "mlp.dense_4h_to_h",
}
_OFF = (
    "parallel_residual shared_attention_norm post_attention_norm post_mlp_norm attention_scores_scalar rope_interleave "
    "attention_logit_softcapping final_logit_softcapping scale_embeddings lm_head_bias rope_local_base_freq "
    "rope_indices latent_attention n_expert_groups n_shared_expert first_k_dense_replace"
)
_ON = "norm_1 norm_2 rotary_percentage routed_scaling_factor"


class _Translation(NamedTuple):
    fields: dict[str, Any]  # over those that every class has
    weights: Weights


def _expect(config: Config, model: str, *, free: str = "", **values: Any) -> None:
    """The switches must stand as in a LLaMA, but for those that have other `values` or are `free`."""
    expected: dict[str, Any] = {**dict.fromkeys(_OFF.split(), 0), **dict.fromkeys(_ON.split(), 1)}
    expected |= {"norm_class_name": "RMSNorm", "norm_qk_type": "default"} | values
    if odd := [key for key in expected if key not in free.split() and (getattr(config, key) or 0) != expected[key]]:
        raise MismatchError(f"{CONFIG} is not {model}'s: see {', '.join(odd)}")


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


def _renamed(config: Config, weights: Weights, layer: Mapping[str, str]) -> Weights:
    weights = renamed(weights, in_layers("transformer.h", _LAYER | dict(layer)) | _ENDS)
    return with_qkv_apart(weights, config.n_head * config.head_size, config.n_query_groups * config.head_size)


def _rope(config: Config) -> dict[str, Any]:
    adjust = config.rope_adjustments
    if adjust.keys() & {"beta_fast", "beta_slow", "mscale_all_dim"}:
        raise MismatchError("LitGPT's yarn is not the yarn of any other format")
    if not adjust.keys() & {"low_freq_factor", "high_freq_factor"}:
        linear = {"rope_type": "linear", "factor": adjust["factor"]} if adjust.get("factor", 1) != 1 else {}
        return {"rope_type": "default", "rope_theta": config.rope_base} | linear
    if missing := {"factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len"} - adjust.keys():
        raise MismatchError(f"rope_adjustments lacks {', '.join(sorted(missing))}")
    factor, low, high = (adjust[key] for key in ("factor", "low_freq_factor", "high_freq_factor"))
    return llama3_rope(config.rope_base, factor, low, high, int(adjust["original_max_seq_len"]))


def _partial_rope(config: Config) -> dict[str, Any]:
    return {"rope_parameters": _rope(config) | {"partial_rotary_factor": config.rotary_percentage}}


def _windows(config: Config) -> dict[str, Any]:
    kinds = ["sliding_attention" if slides else "full_attention" for slides in config.is_sliding]
    return {"layer_types": kinds, "use_sliding_window": True, "sliding_window": config.sliding_window_size or None}


def _one_window(config: Config) -> dict[str, Any]:
    """For a class whose layers are all alike."""
    if len(set(config.is_sliding)) > 1:
        raise MismatchError(f"{CONFIG} has a window in only some layers, which transformers' model cannot follow")
    return {
        "use_sliding_window": True,
        "sliding_window": config.sliding_window_size if config.is_sliding[0] else None,
    }


def _llama(config: Config, weights: Weights) -> _Translation:
    _expect(config, "a LLaMA")
    fields = llama_type(config.n_embd, config.n_head)
    if config.norm_qk or config.sliding_window_size:
        fields = {"model_type": "qwen3" if config.norm_qk else "qwen2"} | _windows(config)
    return _Translation(fields, _renamed(config, weights, {}))


def _phi3(config: Config, weights: Weights) -> _Translation:
    """For a LLaMA whose RoPE turns only a part of each head."""
    _expect(config, "a Phi-3", free="rotary_percentage", norm_qk=False)
    weights = _renamed(config, weights, {"attn.qkv": "self_attn.qkv_proj"})
    for gate in [name for name in weights if ".gate_proj." in name]:
        required(weights, up := gate.replace(".gate_", ".up_"))
        weights[gate.replace(".gate_", ".gate_up_")] = shaping.concatenated([weights.pop(gate), weights.pop(up)])
    return _Translation({"model_type": "phi3"} | _partial_rope(config) | _one_window(config), weights)


def _mixture(config: Config, weights: Weights) -> _Translation:
    _expect(config, "a Mixtral or Qwen3-MoE", bias=False)
    width = config.moe_intermediate_size or config.intermediate_size
    fields = _one_window(config) | {"num_local_experts": config.n_expert}
    fields["num_experts_per_tok"] = config.n_expert_per_token
    if config.norm_qk:
        fields |= {"model_type": "qwen3_moe", "moe_intermediate_size": width, "norm_topk_prob": True}
        module, matrices = "mlp", _MLP
    else:
        fields |= {"model_type": "mixtral", "intermediate_size": width}
        module, matrices = "block_sparse_moe", {"fc_1": "w1", "fc_2": "w3", "proj": "w2"}
    names = {f"mlp.experts.{{}}.{old}": f"{module}.experts.{{}}.{new}" for old, new in matrices.items()}
    return _Translation(fields, _renamed(config, weights, names | {"mlp.gate": f"{module}.gate"}))


def _olmo2(config: Config, weights: Weights) -> _Translation:
    norms: dict[str, Any] = {"norm_1": False, "norm_2": False, "norm_qk": True, "norm_qk_type": "olmo2"}
    _expect(config, "an OLMo 2", sliding_window_size=0, post_attention_norm=True, post_mlp_norm=True, **norms)
    return _Translation({"model_type": "olmo2"}, _renamed(config, weights, _POST_NORMS))


def _gemma3_ropes(config: Config) -> dict[str, Any]:
    """LitGPT chooses a layer's RoPE apart from its window, and never scales the local one."""
    if config.rope_local_base_freq is None and not config.rope_indices:
        return {"full_attention": _rope(config), "sliding_attention": _rope(config)}
    is_local = [bool(index) for index in config.rope_indices or [1] * config.n_layer]
    if config.rope_local_base_freq is None or is_local != config.is_sliding:
        raise MismatchError(f"{CONFIG} gives the local RoPE to other layers than the window: see rope_indices")
    local = {"rope_type": "default", "rope_theta": config.rope_local_base_freq}
    return {"full_attention": _rope(config), "sliding_attention": local}


def _gemma(config: Config, weights: Weights) -> _Translation:
    fields = _windows(config) | {
        "model_type": "gemma2",
        "sliding_window": config.sliding_window_size or config.block_size,
        "hidden_activation": _activation(config),
        "query_pre_attn_scalar": config.attention_scores_scalar or config.head_size,
        "attn_logit_softcapping": config.attention_logit_softcapping,
        "final_logit_softcapping": config.final_logit_softcapping,
    }
    own = "rope_local_base_freq rope_indices" if config.norm_qk else "attention_logit_softcapping"
    free = f"attention_scores_scalar final_logit_softcapping {own}"
    _expect(config, "a Gemma", free=free, scale_embeddings=True, post_attention_norm=True, post_mlp_norm=True)
    if config.norm_qk:
        fields |= {"model_type": "gemma3_text", "rope_parameters": _gemma3_ropes(config)}
    return _Translation(fields, _renamed(config, weights, _POST_NORMS | {"norm_2": "pre_feedforward_layernorm"}))


def _gpt_neox(config: Config, weights: Weights) -> _Translation:
    """transformers holds Q, K and V head by head."""
    _expect(
        config,
        "a GPT-NeoX",
        free="parallel_residual rotary_percentage",
        norm_class_name="LayerNorm",
        norm_qk=False,
        sliding_window_size=0,
        n_query_groups=config.n_head,
        head_size=config.n_embd / config.n_head,
    )
    fields = {
        "model_type": "gpt_neox",
        "layer_norm_eps": config.norm_eps,
        "use_parallel_residual": config.parallel_residual,
    }
    by_head = partial(shaping.reordered, arrange=lambda rows: rows.view(3, config.n_head, -1).transpose(0, 1))
    names = in_layers("transformer.h", _NEOX_LAYER, "gpt_neox.layers") | _NEOX_ENDS
    return _Translation(fields | _partial_rope(config), renamed(changed(weights, r"\.attn\.qkv\.", by_head), names))


def _nearest_class(config: Config) -> Callable[[Config, Weights], _Translation]:
    if config.mlp_class_name == "GptNeoxMLP":
        return _gpt_neox
    if config.mlp_class_name == "LLaMAMoE":
        return _mixture
    if config.post_attention_norm:
        return _gemma if config.norm_1 else _olmo2
    return _llama if config.rotary_percentage == 1 else _phi3


def _activation(config: Config) -> str:
    if config.mlp_class_name in ("LLaMAMLP", "LLaMAMoE"):
        return "silu"
    if config.mlp_class_name not in ("GemmaMLP", "GptNeoxMLP"):
        raise MismatchError(f"{CONFIG} has the mlp_class_name {config.mlp_class_name}, which LitGPT lacks")
    return "gelu_new" if config.gelu_approximate == "tanh" else "gelu"


def _set_biases(config: Config, model: Any) -> None:
    """No class of transformers has every mix that LitGPT allows."""
    for name, module in model.base_model.layers.named_modules():
        if isinstance(module, torch.nn.Linear):
            is_qkv = name.endswith((".q_proj", ".k_proj", ".v_proj", ".qkv_proj", ".query_key_value"))
            bias = torch.nn.Parameter(torch.empty(module.out_features, device="meta"))
            module.register_parameter("bias", bias if config.bias or (config.attn_bias and is_qkv) else None)


def read(config: Config, weights: Weights) -> Reading:
    translate = _nearest_class(config)
    # The model's name alone decides whether an RMS norm adds one to its weight, and whether a layer norm has any.
    if translate is _gpt_neox and "OLMo" in config.name:
        raise MismatchError(f"{CONFIG} is not a GPT-NeoX's: see name")
    if translate is not _gpt_neox and ("Gemma" in config.name) != (translate is _gemma):
        raise MismatchError(f"{CONFIG} has a name that changes what its norms compute: only a Gemma's may hold Gemma")
    fields, weights = translate(config, weights)
    common = {
        "vocab_size": config.padded_vocab_size,
        "hidden_size": config.n_embd,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.n_query_groups,
        "head_dim": config.head_size,
        "max_position_embeddings": config.block_size,
        "hidden_act": _activation(config),
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": _rope(config),
        "tie_word_embeddings": False,
        "pad_token_id": None,
    }
    condensed = torch.full(((config.turned + 1) // 2,), config.rope_condense_ratio, dtype=torch.float64)
    divisors = dict.fromkeys(("", "full_attention", "sliding_attention"), condensed)
    return Reading(common | fields, weights, divisors, partial(_set_biases, config))
