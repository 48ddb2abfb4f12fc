"""llama.cpp's `olmo2`, which holds OLMo 3 too. It needs a head of its own, and adds no bias anywhere."""

from ckptflow.verification.readings.base import Reading, required
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, POST_NORMS, QK_NORMS, GgufModel


def read(model: GgufModel) -> Reading:
    required(model.weights, "output.weight")
    model.refuse_tensors(r"\.bias$|\.attn_norm\.")
    model.expect_square_queries()
    config = model.llama_config("olmo2")
    model.ignore("rope.freq_base_swa")
    layer_types = model.layer_types(4)
    if window := model.key("attention.sliding_window", int, 0):
        unscaled = {"rope_type": "default", "rope_theta": model.rope()["rope_theta"]}
        config |= {
            "model_type": "olmo3",
            "sliding_window": window,
            "layer_types": layer_types,
            "rope_parameters": {"full_attention": model.rope(), "sliding_attention": unscaled},
        }
    return Reading(config, model.renamed(ATTENTION | QK_NORMS | MLP | POST_NORMS))
