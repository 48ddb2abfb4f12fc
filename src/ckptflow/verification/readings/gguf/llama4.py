"""llama.cpp's `llama4`. It fixes the chunks, the layers without RoPE, and how their queries grow with the position."""

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.experts import transposed_experts
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, GgufModel, separate_experts, shared_expert

_LAYER = ATTENTION | {
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "feed_forward.router",
    **{name: path.replace("mlp.", "feed_forward.") for name, path in MLP.items()},
    **separate_experts("feed_forward"),
    **shared_expert("feed_forward.shared_expert"),
}
_CHUNK = 8192
_EXPERTS_OF_MAVERICK = 128


def read(model: GgufModel) -> Reading:
    if not model.key("attention.sliding_window", int, _CHUNK):
        raise MismatchError("llama4.attention.sliding_window is 0, which transformers' model cannot follow")
    model.expect("rope.freq_base_swa", model.rope()["rope_theta"])
    step, counts = model.key("interleave_moe_layer_step", int), model.expert_counts()
    config = model.llama_config("llama4_text") | {
        **counts,
        "intermediate_size": model.key("expert_feed_forward_length", int),
        "intermediate_size_mlp": model.mlp_width,
        "moe_layers": [layer for layer in range(model.layers) if step and (layer + 1) % step == 0],
        "layer_types": [kind.replace("sliding", "chunked") for kind in model.layer_types(4)],
        "attention_chunk_size": _CHUNK,
        "no_rope_layer_interval": 4,
        "attn_temperature_tuning": True,
        "floor_scale": _CHUNK,
        "attn_scale": 0.1,
        "use_qk_norm": counts["num_local_experts"] != _EXPERTS_OF_MAVERICK,
        "attention_bias": model.qkv_biases(),
    }
    divisors = model.rope_divisors()
    return Reading(config, transposed_experts(model.renamed(_LAYER)), divisors)
