"""llama.cpp's `qwen2moe`. It needs a head of its own, and leaves the chosen experts' weights as they are."""

from typing import Any

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Reading, required
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, GgufModel, experts, shared_expert
from ckptflow.verification.readings.gguf.qwen3moe import mixture

MIXTURE = experts() | shared_expert("mlp.shared_expert") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}


def with_shared_expert(model: GgufModel, *, normalises: bool) -> dict[str, Any]:
    """The shared expert's gate may be stored as a vector."""
    model.change(r"\.ffn_gate_inp_shexp\.", lambda weight: shaping.reshaped(weight, 1, model.width))
    width = model.key("expert_shared_feed_forward_length", int, 0) or model.mlp_width
    return mixture(model, normalises=normalises) | {"shared_expert_intermediate_size": width}


def read(model: GgufModel) -> Reading:
    required(model.weights, "output.weight")
    model.expect_square_queries()
    config = model.llama_config("qwen2_moe") | with_shared_expert(model, normalises=False)
    config["qkv_bias"] = model.optional_biases("attn_q", "attn_k", "attn_v")
    model.fuse_experts()
    return Reading(config, model.renamed(LLAMA_LAYER | MIXTURE))
