"""llama.cpp's `gpt2`."""

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import GgufModel

_LAYER = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_ENDS = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"}


def expect_plain_heads(model: GgufModel) -> None:
    model.expect("attention.head_count_kv", model.heads)
    for key in ("attention.key_length", "attention.value_length"):
        model.expect(key, model.width // model.heads)


def read(model: GgufModel) -> Reading:
    expect_plain_heads(model)
    config = model.sizes() | {
        "model_type": "gpt2",
        "n_inner": model.key("feed_forward_length", int),
        "layer_norm_epsilon": model.key("attention.layer_norm_epsilon", float),
        "activation_function": "gelu_new",
    }
    model.change(r"\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", shaping.transposed)
    return Reading(config, model.renamed(_LAYER, _ENDS, "h"))
