"""llama.cpp's `gpt-oss`. It holds the experts' gate and up projections apart, and needs a head of its own."""

from typing import Any

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Reading, required
from ckptflow.verification.readings.experts import transposed_experts
from ckptflow.verification.readings.gguf.model import ATTENTION, GgufModel, separate_experts

_LAYER = ATTENTION | {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    **separate_experts("mlp"),
}


def read(model: GgufModel) -> Reading:
    required(model.weights, "output.weight")
    required(model.weights, "blk.0.attn_output.bias")
    model.optional_biases("attn_q", "attn_k", "attn_v", always=True)
    model.expect("rope.freq_base_swa", model.rope()["rope_theta"])
    config: dict[str, Any] = model.llama_config("gpt_oss") | {
        **model.expert_counts(),
        "intermediate_size": model.key("expert_feed_forward_length", int),
        "sliding_window": model.key("attention.sliding_window", int),
        "layer_types": model.layer_types(2),
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    # llama.cpp always rounds the ends of yarn's ramp to whole dimensions, and the published models never do. No file
    # can change that, so it counts as the program's approximation, of which the conversion leaves a note.
    truncates = model.key("rope.scaling.yarn_truncate", bool, False)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = truncates
    return Reading(config, transposed_experts(model.renamed(_LAYER), shaping.alternating))
