"""llama.cpp's `olmo2`. It needs a head of its own, and adds no bias anywhere."""

from ckptflow.verification.readings.base import Reading, required
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, QK_NORMS, GgufModel

_POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def read(model: GgufModel) -> Reading:
    required(model.weights, "output.weight")
    model.refuse_tensors(r"\.bias$|\.attn_norm\.")
    return Reading(model.llama_config("olmo2"), model.renamed(ATTENTION | QK_NORMS | MLP | _POST_NORMS))
