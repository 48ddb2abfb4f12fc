"""llama.cpp's `glm4`. RoPE turns neighbouring rows, as in transformers' model."""

from typing import Any

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import ATTENTION, GgufModel
from ckptflow.verification.readings.gguf.phi3 import FUSED_MLP

_NORMS = {
    "post_attention_norm": "post_self_attn_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def glm_config(model: GgufModel, model_type: str) -> dict[str, Any]:
    model.leave_out_draft_layers()
    biased = model.optional_biases("attn_q", "attn_k", "attn_v")
    return model.llama_config(model_type, partial=True) | {"attention_bias": biased}


def read(model: GgufModel) -> Reading:
    return Reading(glm_config(model, "glm4"), model.renamed(ATTENTION | FUSED_MLP | _NORMS))
