"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from ckptflow.architectures import experts
from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, UNTIED
from ckptflow.bindings import Binding, Fixed, Has, Key
from ckptflow.bindings.gguf_rope import YarnKey
from ckptflow.bindings.hf_rope import ORIGINAL, Rope
from ckptflow.bindings.windows import HF_WINDOW, GgufPeriod, LayerTypes, full_every, gguf_window
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Interleave, Transpose
from ckptflow.spec import Spec
from ckptflow.spec.names import EXPERT_DOWN, EXPERT_GATE, EXPERT_UP, MLP_NORM, ROUTER
from ckptflow.spec.rope import Yarn


def _hf_rows(spec: Spec) -> list[Row]:
    gate_and_up = Interleave(EXPERT_GATE, EXPERT_UP, groups=spec.experts.width)
    return [
        Row("model.layers.{i}.mlp.router.*", ROUTER),
        Row("model.layers.{i}.mlp.experts.gate_up_proj", Transpose(gate_and_up)),
        Row("model.layers.{i}.mlp.experts.gate_up_proj_bias", gate_and_up, "bias"),
        Row("model.layers.{i}.mlp.experts.down_proj", Transpose(EXPERT_DOWN)),
        Row("model.layers.{i}.mlp.experts.down_proj_bias", EXPERT_DOWN, "bias"),
    ]


def _notes(spec: Spec) -> list[str]:
    if isinstance(spec.rope.scaling, Yarn) and not spec.rope.scaling.truncate:
        return [
            "llama.cpp rounds the ends of yarn's ramp to whole dimensions, where this model says `truncate: false`; "
            "it does so for every gpt-oss file, and its logits differ a little from transformers'"
        ]
    return []


GPT_OSS = DECODER.variant(
    "gpt_oss",
    family="gpt_oss",
    settings={
        "attention.sinks": True,
        "experts.bias": True,
        "experts.swiglu_alpha": 1.702,
        "experts.swiglu_limit": 7.0,
        "layer_types": lambda settings: full_every(2, settings),
    },
    hf=Binding(
        "GptOssForCausalLM",
        Key("intermediate_size", "experts.width", "mlp.width"),
        Key("num_local_experts", "experts.count", default=128, aliases=("num_experts",)),
        experts.HF_USED,
        Key("swiglu_alpha", "experts.swiglu_alpha"),
        Key("swiglu_limit", "experts.swiglu_limit"),
        ATTENTION_BIAS,
        HF_WINDOW,
        LayerTypes(),
        Rope(default={"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096, "truncate": False}),
        without=["hidden_act"],
        defaults={
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "num_experts_per_tok": 4,
            "attention_bias": True,
            "sliding_window": 128,
        },
        tensors=_hf_rows,
    ),
    gguf=Binding(
        "gpt-oss",
        *experts.GGUF_COUNTS,
        experts.GGUF_WIDTH,
        Has("blk.0.attn_q.bias", "attention.qkv_bias"),
        Fixed("attention.out_bias", True),
        UNTIED,
        gguf_window(),
        GgufPeriod(2),
        # llama.cpp has one approximation for both. It ignores this key, which is for the way back.
        YarnKey("yarn_truncate", lambda flag: {"truncate": flag}, lambda yarn: yarn.truncate or None, False, bool),
        tensors=lambda spec: [Row("blk.{i}.post_attention_norm.weight", MLP_NORM)],
        notes=_notes,
    ),
)
