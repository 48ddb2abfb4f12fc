"""Cohere2: attention beside the MLP under one layer norm, RoPE in the sliding layers only, and scaled logits."""

from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, PLAIN_HEAD_DIM
from ckptflow.bindings import Binding, Fixed, Key
from ckptflow.bindings.windows import GgufPeriod, LayerTypes, Period, gguf_window
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL

_LOGIT_SCALE = Key(
    "logit_scale", "logit_divisor", read=lambda scale, _: 1 / scale, write=lambda divisor, _: 1 / divisor
)


def _full_layers(settings: Settings) -> tuple[int, ...]:
    has_window = settings["attention.window"]
    return tuple(layer for layer, kind in enumerate(settings["layer_types"]) if kind == FULL or not has_window)


COHERE2 = DECODER.variant(
    "cohere2",
    family="cohere",
    settings={
        "norms.kind": "layer without bias",
        "norms.before_mlp": False,
        "parallel_residual": True,
        "rope.interleaved": True,
        "nope_layers": _full_layers,
    },
    hf=Binding(
        "Cohere2ForCausalLM",
        Key("layer_norm_eps", "norms.eps", default=1e-5),
        _LOGIT_SCALE,
        ATTENTION_BIAS,
        Key("sliding_window", "attention.window"),
        Period("sliding_window_pattern", 4),
        LayerTypes(),
        without=["rms_norm_eps"],
        defaults={
            "vocab_size": 256000,
            "hidden_size": 8192,
            "intermediate_size": 22528,
            "num_hidden_layers": 40,
            "num_attention_heads": 64,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
            "logit_scale": 0.0625,
            "sliding_window": 4096,
        },
    ),
    gguf=Binding(
        "cohere2",
        Key("attention.layer_norm_epsilon", "norms.eps"),
        _LOGIT_SCALE,
        gguf_window(),
        GgufPeriod(4),
        Fixed("tied", True),
        PLAIN_HEAD_DIM,
        without=["attention.layer_norm_rms_epsilon"],
    ),
)
