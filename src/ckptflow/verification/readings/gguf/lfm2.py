"""llama.cpp's `lfm2`. A layer that has no key heads has a short convolution in place of attention."""

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import ATTENTION, GgufModel

_LAYER = ATTENTION | {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
_ENDS = {"token_embd": "model.embed_tokens", "token_embd_norm": "model.embedding_norm", "output": "lm_head"}


def read(model: GgufModel) -> Reading:
    model.expect_square_queries()
    kv_heads = model.by_layer("attention.head_count_kv", int, model.heads)
    config = model.llama_config("lfm2") | {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": model.key("shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,
    }
    config["norm_eps"] = config.pop("rms_norm_eps")
    model.change(r"\.shortconv\.conv\.", shaping.depthwise)
    return Reading(config, model.renamed(_LAYER, _ENDS))
