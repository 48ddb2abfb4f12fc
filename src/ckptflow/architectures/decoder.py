"""What today's decoders share: RMS norms, RoPE, grouped attention and a gated MLP. No model is just this."""

from typing import Literal

from ckptflow.architectures.declaration import Architecture
from ckptflow.bindings import Binding, Fixed, Has, Key, Left, Only, Require
from ckptflow.bindings.gguf_rope import RopeScaling
from ckptflow.bindings.hf_rope import Rope
from ckptflow.spec import Settings

_SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


def activation(name: str, tanh_gelu: str = "gelu_new") -> Key:
    """`tanh_gelu` is the spelling that the architecture's published configs use, and some programs insist on."""
    return Key(
        name,
        "mlp.activation",
        read=lambda value, settings: _SAME_ACTIVATION.get(value, value),
        write=lambda value, settings: tanh_gelu if value == "gelu_new" else value,
    )


def _width_of_whole_heads(settings: Settings) -> str | None:
    if settings["width"] % settings["attention.heads"]:
        return f"hidden_size is {settings['width']}, and the class needs a multiple of its heads"
    return None


def _plain_head_dim(settings: Settings) -> str | None:
    if settings["attention.head_dim"] * settings["attention.heads"] != settings["width"]:
        return f"head_dim is {settings['attention.head_dim']}, but the format fixes it at width / heads"
    return None


def _whole_heads_turned(settings: Settings) -> str | None:
    if settings["rope.dim"] != settings["attention.head_dim"]:
        return f"rope.dimension_count is {settings['rope.dim']}, but the program turns whole heads"
    return None


# Rows that many declarations add.
ATTENTION_BIAS = Key("attention_bias", "attention.qkv_bias", "attention.out_bias")
MLP_BIAS = Key("mlp_bias", "mlp.bias")
WIDTH_OF_WHOLE_HEADS = Require("width", _width_of_whole_heads)
PLAIN_HEAD_DIM = Require("head_dim", _plain_head_dim)
WHOLE_HEADS_TURNED = Require("rope", _whole_heads_turned)
UNTIED = Fixed("tied", False)  # for a graph of llama.cpp's that needs the head written out

# Layers past the model's own, which guess further tokens to speed up generation.
PREDICTION_NOTE = "the multi-token-prediction layers are left out; the model's own logits do not depend on them"
LEFT_IN_HF = Left(lambda spec: rf"layers\.{spec.layers}\..*", PREDICTION_NOTE)
LEFT_IN_GGUF = Left(lambda spec: rf"blk\.{spec.layers}\..*", PREDICTION_NOTE)
GGUF_PREDICTION_LAYERS = Key(
    "nextn_predict_layers",
    "layers",
    kind=Literal[1],
    read=lambda count, settings: max(1, settings["layers"] - count),
    write=lambda layers, settings: None,
)

HF_EVERY_MODEL = (Key("vocab_size", "vocab"), Key("tie_word_embeddings", "tied"), Only("is_causal", True))
GGUF_EVERY_MODEL = (
    Key("vocab_size", "vocab"),
    Key("context_length", "context"),
    Key("embedding_length", "width"),
    Key("block_count", "layers"),
    Key("feed_forward_length", "mlp.width"),
    Key("attention.head_count", "attention.heads"),
    Has("output.weight", "tied", absent=True),
    Only("attention.causal", True),
)

DECODER = Architecture(
    "decoder",
    family="llama",
    settings={},
    hf=Binding(
        "",
        *HF_EVERY_MODEL,
        Key("hidden_size", "width"),
        Key("intermediate_size", "mlp.width"),
        Key("num_hidden_layers", "layers"),
        Key("num_attention_heads", "attention.heads"),
        Key("num_key_value_heads", "attention.kv_heads"),
        Key("head_dim", "attention.head_dim"),
        Key("max_position_embeddings", "context"),
        Key("rms_norm_eps", "norms.eps"),
        activation("hidden_act"),
        Rope(),
        Only("per_layer_config", {}),
        defaults={
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
        },
        buffers=[r"(.*\.)?rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)"],
    ),
    gguf=Binding(
        "",
        *GGUF_EVERY_MODEL,
        Key("attention.head_count_kv", "attention.kv_heads"),
        Key("attention.value_length", "attention.head_dim"),
        Key("attention.key_length", "attention.head_dim"),
        Key("attention.layer_norm_rms_epsilon", "norms.eps"),
        Key("rope.dimension_count", "rope.dim"),
        Key("rope.freq_base", "rope.theta"),
        RopeScaling(),
        WHOLE_HEADS_TURNED,
    ),
)
