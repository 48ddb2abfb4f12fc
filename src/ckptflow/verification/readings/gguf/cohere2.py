"""llama.cpp's `cohere2`. Its head is always the embedding. RoPE turns neighbouring rows, as in transformers' model."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, GgufModel


def read(model: GgufModel) -> Reading:
    model.refuse_tensors(r"^output\.")
    model.expect_square_queries()
    model.ignore("rope.freq_base_swa")
    config = model.llama_config("cohere2", eps="epsilon") | {
        "sliding_window": model.key("attention.sliding_window", int),
        "layer_types": model.layer_types(4),
        "logit_scale": model.key("logit_scale", float) or 1.0,
        "attention_bias": model.qkv_biases(),
    }
    config["layer_norm_eps"] = config.pop("rms_norm_eps")
    return Reading(config, model.renamed(ATTENTION | MLP))
