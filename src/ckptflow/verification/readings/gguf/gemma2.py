"""llama.cpp's `gemma2`. It always caps scores and logits, and its head is always the embedding."""

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, POST_NORMS, GgufModel

LAYER = ATTENTION | MLP | POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_LAYERS_OF_27B = 46
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def read(model: GgufModel) -> Reading:
    model.refuse_tensors(r"^output\.")
    model.expect("rope.freq_base_swa", model.rope()["rope_theta"])
    caps = {name: model.key(name, float, default) for name, default in _CAPS.items()}
    if not all(caps.values()):
        raise MismatchError("a soft cap of gemma2 is 0, and llama.cpp would divide by it")
    config = model.llama_config("gemma2") | {
        **caps,
        "sliding_window": model.key("attention.sliding_window", int, 4096),
        "layer_types": model.layer_types(2),
        "query_pre_attn_scalar": model.width // model.heads if model.layers == _LAYERS_OF_27B else model.head_size,
        "attention_bias": model.qkv_biases(),
    }
    model.offset_norms()
    return Reading(config, model.renamed(LAYER))
