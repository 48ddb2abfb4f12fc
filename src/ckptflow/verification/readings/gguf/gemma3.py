"""llama.cpp's `gemma3`. Its norms multiply by the stored weight, and transformers' by one more than theirs."""

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, QK_NORMS, GgufModel

LAYER = (
    ATTENTION
    | QK_NORMS
    | MLP
    | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
)
_LAYERS_OF_27B = 62


def read(model: GgufModel) -> Reading:
    window = model.key("attention.sliding_window", int, 0)
    kinds, local_base = model.layer_types(6), model.key("rope.freq_base_swa", float, 10000.0)
    model.refuse_tensors(r"attn_output\.bias")
    config = model.llama_config("gemma3_text") | {
        "sliding_window": window or model.key("context_length", int),
        "layer_types": kinds if window else ["full_attention"] * model.layers,
        "rope_parameters": {
            "full_attention": model.rope(),
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
        "query_pre_attn_scalar": model.width // model.heads if model.layers == _LAYERS_OF_27B else model.head_size,
        "final_logit_softcapping": model.key("final_logit_softcapping", float, 0.0) or None,
        "attention_bias": model.optional_biases("attn_q", "attn_k", "attn_v", "attn_output"),
    }
    model.change(r"norm\.weight", lambda weight: shaping.mapped(weight, lambda values: values - 1))
    return Reading(config, model.renamed(LAYER))
