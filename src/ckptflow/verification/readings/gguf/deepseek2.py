"""llama.cpp's `deepseek2`, as far as it is DeepSeek-V3. RoPE turns neighbouring rows, as in transformers' model."""

import math
from typing import Any

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import (
    LLAMA_LAYER,
    GgufModel,
    experts,
    shared_expert,
)

MIXTURE = experts() | shared_expert("mlp.shared_experts") | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
_LAYER = {
    **LLAMA_LAYER,
    **MIXTURE,
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}
SIGMOID = 2  # as a value of `expert_gating_func`


def mixture(model: GgufModel, default_gating: int) -> dict[str, Any]:
    """Experts that are chosen in groups, by sigmoid scores and a bias."""
    if (model.key("expert_gating_func", int, 0) or default_gating) != SIGMOID:
        raise MismatchError("expert_gating_func is not the sigmoid, which transformers' model always uses")
    counts = model.expert_counts("n_routed_experts")
    groups, used = model.key("expert_group_count", int, 0), model.key("expert_group_used_count", int, 0)
    if groups > 1 and not 0 < used < groups < counts["n_routed_experts"]:
        raise MismatchError(f"{used} of {groups} groups of experts are used, which llama.cpp refuses")
    return counts | {
        "moe_intermediate_size": model.key("expert_feed_forward_length", int),
        "n_shared_experts": model.key("expert_shared_count", int),
        "first_k_dense_replace": model.key("leading_dense_block_count", int, 0),
        "routed_scaling_factor": model.key("expert_weights_scale", float, 0.0) or 1.0,
        "norm_topk_prob": model.key("expert_weights_norm", bool, False),
        "n_group": max(groups, 1),
        "topk_group": used if groups > 1 else 1,
    }


def _head_sizes(model: GgufModel, rank: int, turned: int) -> tuple[int, int]:
    """Of keys and values. The plain keys give them in older files, and the size of the cache in newer ones."""
    sizes = model.key("attention.key_length_mla", int, 0), model.key("attention.value_length_mla", int, 0)
    cached = model.head_size, model.key("attention.value_length", int, model.width // model.heads)
    kv_heads = max(model.by_layer("attention.head_count_kv", int, model.heads))
    if not all(sizes) and kv_heads == model.heads:
        model.refuse_tensors(r"\.attn_[kv]_b\.")
        return cached
    if not all(sizes) or (kv_heads, *cached) != (1, rank + turned, rank):
        raise MismatchError("deepseek2's key and value heads do not fit its latent attention")
    model.refuse_tensors(r"\.attn_kv_b\.")
    return sizes


def _rope_and_score_gain(model: GgufModel) -> tuple[dict[str, Any], float]:
    """Any scaling makes the scores grow. Under yarn, a multiplier takes the place of the usual gain."""
    rope = model.rope(partial=True)
    del rope["partial_rotary_factor"]
    growth, multiplier = math.log(rope.get("factor", 1)), model.key("rope.scaling.yarn_log_multiplier", float, 0.0)
    gain = 1 + 0.1 * growth
    if rope["rope_type"] == "yarn" and multiplier:
        gain = rope["attention_factor"] = 1.0
    return rope, (gain * (1 + multiplier * growth)) ** 2


def _set_attention(model: Any) -> None:
    """transformers' latent norms have a fixed eps, where llama.cpp's have the model's."""
    for layer in model.model.layers:
        layer.self_attn.scaling = model.config.score_scale
        for norm in filter(None, (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm)):
            norm.variance_epsilon = model.config.rms_norm_eps


def read(model: GgufModel) -> Reading:
    sizes, eps = model.sizes(), model.key("attention.layer_norm_rms_epsilon", float)
    # llama.cpp knows some published models by their sizes.
    is_lite = model.layers in (26, 27) or (model.layers, sizes["vocab_size"]) == (48, 128256)
    is_glm = model.layers in (47, 48) and sizes["vocab_size"] == 154880
    rank, turned = model.key("attention.kv_lora_rank", int), model.key("rope.dimension_count", int, model.head_size)
    (key_size, value_size), (rope, gain) = _head_sizes(model, rank, turned), _rope_and_score_gain(model)
    config: dict[str, Any] = sizes | {
        **mixture(model, SIGMOID if is_glm else 0),
        "model_type": "deepseek_v3",
        "intermediate_size": model.mlp_width,
        "num_key_value_heads": model.heads,
        "q_lora_rank": None if is_lite else model.key("attention.q_lora_rank", int) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key_size - turned,
        "v_head_dim": value_size,
        "rms_norm_eps": eps,
        "rope_parameters": rope,
        "score_scale": gain / math.sqrt(key_size),  # for `_set_attention`
    }
    for keys, values, both in model.pop_pairs("attn_k_b", "attn_v_b", "attn_kv_b"):
        model.weights[both] = shaping.latent_heads(keys, values)
    for layer in range(config["first_k_dense_replace"], model.layers):
        model.weights.setdefault(f"blk.{layer}.exp_probs_b.bias", shaping.zeros(config["n_routed_experts"]))
    model.fuse_experts(may_be_fused=True)
    return Reading(config, model.renamed(_LAYER), adjust=_set_attention)
