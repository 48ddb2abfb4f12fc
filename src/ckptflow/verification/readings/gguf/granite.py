"""llama.cpp's `granite`: LLaMA with four scales."""

from typing import Any

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.llama import biases
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, GgufModel


def granite_config(model: GgufModel, model_type: str) -> dict[str, Any]:
    """llama.cpp takes a scale of 0 as not set."""
    model.expect("rope.scaling.finetuned", True)  # here it switches RoPE on
    scales = {
        "embedding_multiplier": model.key("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": model.key("residual_scale", float, 0.0) or 1.0,
        "attention_multiplier": model.key("attention.scale", float, 0.0) or model.head_size**-0.5,
        "logits_scaling": model.key("logit_scale", float),
    }
    return model.llama_config(model_type) | scales | biases(model)


def read(model: GgufModel) -> Reading:
    config, divisors = granite_config(model, "granite"), model.rope_divisors()
    model.unpair_rope()
    return Reading(config, model.renamed(LLAMA_LAYER), divisors)
