"""llama.cpp's `gemma4`. Its sliding and full layers differ in their heads, and its norms have no offset."""

from typing import Any

import torch

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading, required
from ckptflow.verification.readings.gguf.gemma2 import LAYER
from ckptflow.verification.readings.gguf.model import ENDS, QK_NORMS, GgufModel

_EXPERTS = {
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_LAYER = {
    **LAYER,
    **QK_NORMS,
    **_EXPERTS,
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_ENDS = ENDS | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _sharing_layers(model: GgufModel, is_sliding: list[bool]) -> int:
    """llama.cpp gives them the K and V of the two layers before them, whatever kind those are."""
    first = model.layers - (sharing := model.key("attention.shared_kv_layers", int, 0))
    if sharing and (first < 2 or any(is_sliding[first - 1 - slides] != slides for slides in is_sliding[first:])):
        raise MismatchError("llama.cpp would give some layers the keys and values of another kind of layer")
    return sharing


def _attention(model: GgufModel, is_sliding: list[bool]) -> dict[str, Any]:
    if not is_sliding or is_sliding[-1]:
        raise MismatchError("gemma4.attention.sliding_window_pattern gives the last layer a window")
    size = model.key("attention.key_length_swa", int)
    turned = model.key("rope.dimension_count_swa", int, model.head_size)
    if not size == turned == model.key("attention.value_length_swa", int):
        raise MismatchError("the sliding layers' key length, value length and RoPE dimensions differ")
    kv_heads = model.by_layer("attention.head_count_kv", int, model.heads)
    local_base = model.key("rope.freq_base_swa", float, 10000.0)
    return {
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in is_sliding],
        "sliding_window": model.key("attention.sliding_window", int),
        "head_dim": size,
        "per_layer_config": {
            layer: {"head_dim": size if slides else model.head_size, "num_key_value_heads": kv_heads[layer]}
            for layer, slides in enumerate(is_sliding)
        },
        "attention_k_eq_v": not any(
            f"blk.{layer}.attn_v.weight" in model.weights for layer, slides in enumerate(is_sliding) if not slides
        ),
        "rope_parameters": {
            "full_attention": model.rope(),
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
    }


def _is_double_wide(model: GgufModel, sharing: int) -> bool:
    widths, width = model.by_layer("feed_forward_length", int), model.mlp_width
    if widths not in ([width] * model.layers, [width] * (model.layers - sharing) + [2 * width] * sharing):
        raise MismatchError(f"gemma4.feed_forward_length is {widths}, which transformers' model cannot follow")
    return widths[-1] != width


def _experts(model: GgufModel) -> dict[str, Any]:
    if not (count := model.key("expert_count", int, 0)):
        model.ignore("expert_feed_forward_length")
        return {}
    model.fuse_experts(may_be_fused=True)
    return {
        "enable_moe_block": True,
        "num_experts": count,
        "top_k_experts": model.key("expert_used_count", int),
        "moe_intermediate_size": model.key("expert_feed_forward_length", int),
    }


def read(model: GgufModel) -> Reading:
    is_sliding = [bool(flag) for flag in model.by_layer("attention.sliding_window_pattern", int)]
    sharing = _sharing_layers(model, is_sliding)
    config = model.llama_config("gemma4_text") | _attention(model, is_sliding) | _experts(model)
    config |= {
        "num_kv_shared_layers": sharing,
        "use_double_wide_mlp": _is_double_wide(model, sharing),
        "hidden_size_per_layer_input": model.key("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": model.key("final_logit_softcapping", float, 30.0) or None,
    }
    required(model.weights, "rope_freqs.weight")
    divisors, one = model.rope_divisors("full_attention"), shaping.mapped(shaping.zeros(1), torch.ones_like)
    model.weights = {f"blk.{layer}.layer_output_scale.weight": one for layer in range(model.layers)} | model.weights
    return Reading(config, model.renamed(_LAYER, _ENDS), divisors)
