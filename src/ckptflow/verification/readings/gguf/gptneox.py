"""llama.cpp's `gptneox`. It holds Q, K and V as three blocks, where transformers holds them head by head."""

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.gpt2 import expect_plain_heads
from ckptflow.verification.readings.gguf.model import GgufModel

_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "attention.query_key_value",
    "attn_output": "attention.dense",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.dense_h_to_4h",
    "ffn_down": "mlp.dense_4h_to_h",
}
_ENDS = {"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm", "output": "embed_out"}


def read(model: GgufModel) -> Reading:
    expect_plain_heads(model)
    # llama.cpp has one approximation for both kinds of GELU, and ignores the key that tells them apart.
    if (activation := model.key("hidden_activation", str, "gelu")) not in ("gelu", "gelu_new"):
        raise MismatchError(f"gptneox.hidden_activation is {activation}, but llama.cpp always uses GELU")
    config = model.sizes() | {
        "model_type": "gpt_neox",
        "intermediate_size": model.key("feed_forward_length", int),
        "layer_norm_eps": model.key("attention.layer_norm_epsilon", float),
        "use_parallel_residual": model.key("use_parallel_residual", bool),
        "hidden_act": activation,
        "rope_parameters": model.rope(partial=True),
        "tie_word_embeddings": False,
    }
    model.change(
        r"\.attn_qkv\.", lambda w: shaping.reordered(w, lambda rows: rows.view(3, model.heads, -1).transpose(0, 1))
    )
    return Reading(config, model.renamed(_LAYER, _ENDS, "gpt_neox.layers"))
