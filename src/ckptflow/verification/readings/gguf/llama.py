"""llama.cpp's `llama`, which holds Mistral too."""

from typing import Any

from ckptflow.verification.readings.base import Reading, llama_type
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, GgufModel


def biases(model: GgufModel) -> dict[str, Any]:
    return {
        "attention_bias": model.optional_biases("attn_q", "attn_k", "attn_v", "attn_output"),
        "mlp_bias": model.optional_biases("ffn_gate", "ffn_up", "ffn_down"),
    }


def read(model: GgufModel) -> Reading:
    config = model.llama_config("llama") | llama_type(model.width, model.heads) | biases(model)
    divisors = model.rope_divisors()
    model.unpair_rope()
    return Reading(config, model.renamed(LLAMA_LAYER), divisors)
