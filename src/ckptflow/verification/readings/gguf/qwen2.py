"""llama.cpp's `qwen2`."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, GgufModel


def read(model: GgufModel) -> Reading:
    model.optional_biases("attn_q", "attn_k", "attn_v", always=True)
    return Reading(model.llama_config("qwen2"), model.renamed(LLAMA_LAYER))
