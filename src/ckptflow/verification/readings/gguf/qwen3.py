"""llama.cpp's `qwen3`."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, QK_NORMS, GgufModel


def read(model: GgufModel) -> Reading:
    model.refuse_tensors(r"attn_output\.bias")
    biased = model.optional_biases("attn_q", "attn_k", "attn_v", "attn_output")
    return Reading(model.llama_config("qwen3") | {"attention_bias": biased}, model.renamed(LLAMA_LAYER | QK_NORMS))
