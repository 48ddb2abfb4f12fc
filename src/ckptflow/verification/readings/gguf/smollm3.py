"""llama.cpp's `smollm3`. Every fourth layer has no RoPE."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, GgufModel


def read(model: GgufModel) -> Reading:
    config = model.llama_config("smollm3") | {"no_rope_layer_interval": 4, "attention_bias": model.qkv_biases()}
    model.unpair_rope()
    return Reading(config, model.renamed(LLAMA_LAYER))
