"""Gemma 2: norms that add 1, before and after each part, and soft caps. Gemma 3 norms Q and K, and has two RoPEs."""

from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, WIDTH_OF_WHOLE_HEADS, activation
from ckptflow.bindings import Binding, Fixed, Fold, Key, Only
from ckptflow.bindings.hf_rope import RopeByLayerType
from ckptflow.bindings.windows import HF_WINDOW, GgufPeriod, LayerTypes, Period, full_every, gguf_window
from ckptflow.records.settings import Real
from ckptflow.spec import Settings
from ckptflow.spec.names import Q_NORM, Q


def llama_cpp_scale(layers_of_27b: int) -> Fixed:
    """llama.cpp has no key for the attention scale. It takes any model with as many layers for the 27B one."""

    def scale(settings: Settings) -> float:
        is_27b = settings["layers"] == layers_of_27b
        size = settings["width"] // settings["attention.heads"] if is_27b else settings["attention.head_dim"]
        return float(max(1, size) ** -0.5)

    return Fixed("attention.scale", scale)


_GEMMA = DECODER.variant(
    "gemma",
    settings={
        "norms.offset": 1.0,
        "norms.after_attention": True,
        "norms.after_mlp": True,
        "mlp.activation": "gelu_new",
        "embedding_scale": lambda settings: settings["width"] ** 0.5,
    },
    hf=Binding(
        "",
        activation("hidden_activation", tanh_gelu="gelu_pytorch_tanh"),
        ATTENTION_BIAS,
        Key(
            "query_pre_attn_scalar",
            "attention.scale",
            kind=Real,
            read=lambda scalar, settings: scalar**-0.5,
            write=lambda scale, settings: max(1, round(scale**-2)),
        ),
        Key("final_logit_softcapping", "logit_softcap"),
        HF_WINDOW,
        Only("use_bidirectional_attention", False),
        WIDTH_OF_WHOLE_HEADS,
        without=["hidden_act"],
        defaults={
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
        },
    ),
    gguf=Binding(""),
)

GEMMA2 = _GEMMA.variant(
    "gemma2",
    settings={"layer_types": lambda settings: full_every(2, settings)},
    hf=Binding(
        "Gemma2ForCausalLM",
        Key("attn_logit_softcapping", "attention.softcap"),
        LayerTypes(),
        defaults={
            "vocab_size": 256000,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
    ),
    gguf=Binding(
        "gemma2",
        Key("attn_logit_softcapping", "attention.softcap", default=50.0),
        Key("final_logit_softcapping", "logit_softcap", default=30.0),
        gguf_window(default=4096),
        GgufPeriod(2),
        llama_cpp_scale(46),
        Fixed("tied", True),
        folds=[Fold("attention.scale", Q)],
    ),
)

GEMMA3 = _GEMMA.variant(
    "gemma3_text",
    wrappers={"gemma3": {"final_logit_softcapping": None}},
    settings={"attention.qk_norm": "per head"},
    hf=Binding(
        "Gemma3ForCausalLM",
        Period("sliding_window_pattern", 6),
        LayerTypes(),
        RopeByLayerType("rope_local_base_freq"),
        defaults={
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
    ),
    gguf=Binding(
        "gemma3",
        Key("final_logit_softcapping", "logit_softcap"),
        gguf_window(is_optional=True),
        GgufPeriod(6),
        Key("rope.freq_base_swa", "local_rope.theta", default=1e4),
        Fixed("local_rope.scaling", None),
        llama_cpp_scale(62),
        folds=[Fold("attention.scale", Q_NORM)],
    ),
)
