"""llama.cpp's `gemma3`. Its norms multiply by the stored weight, and transformers' by one more than theirs."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.gemma2 import LAYER
from ckptflow.verification.readings.gguf.model import QK_NORMS, GgufModel

_LAYERS_OF_27B = 62


def read(model: GgufModel) -> Reading:
    window = model.key("attention.sliding_window", int, 0)
    kinds, local_base = model.layer_types(6), model.key("rope.freq_base_swa", float, 10000.0)
    config = model.llama_config("gemma3_text") | {
        "sliding_window": window or model.key("context_length", int),
        "layer_types": kinds if window else ["full_attention"] * model.layers,
        "rope_parameters": {
            "full_attention": model.rope(),
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
        "query_pre_attn_scalar": model.width // model.heads if model.layers == _LAYERS_OF_27B else model.head_size,
        "final_logit_softcapping": model.key("final_logit_softcapping", float, 0.0) or None,
        "attention_bias": model.qkv_biases(),
    }
    model.offset_norms()
    return Reading(config, model.renamed(LAYER | QK_NORMS))
