"""llama.cpp's `llama`, which holds Mistral and Mixtral too."""

from typing import Any

from ckptflow.verification.readings.base import Reading, llama_type
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, GgufModel, experts


def biases(model: GgufModel) -> dict[str, Any]:
    return {
        "attention_bias": model.optional_biases("attn_q", "attn_k", "attn_v", "attn_output"),
        "mlp_bias": model.optional_biases("ffn_gate", "ffn_up", "ffn_down"),
    }


def read(model: GgufModel) -> Reading:
    config = model.llama_config("llama") | llama_type(model.width, model.heads) | biases(model)
    if model.key("expert_count", int, 0):
        config |= {"model_type": "mixtral"} | model.expert_counts()
        model.fuse_experts()
    divisors = model.rope_divisors()
    model.unpair_rope()
    return Reading(config, model.renamed(LLAMA_LAYER | experts()), divisors)
