"""llama.cpp's `qwen3`."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, QK_NORMS, GgufModel


def read(model: GgufModel) -> Reading:
    config = model.llama_config("qwen3") | {"attention_bias": model.qkv_biases()}
    return Reading(config, model.renamed(LLAMA_LAYER | QK_NORMS))
