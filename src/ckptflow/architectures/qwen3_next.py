"""Qwen3-Next and Qwen3.5: linear attention in most layers, gated attention in the others, and norms that add 1."""

from ckptflow.architectures import experts, qwen_moe
from ckptflow.architectures.decoder import GGUF_PREDICTION_LAYERS, LEFT_IN_GGUF, PREDICTION_NOTE, WHOLE_HEADS_TURNED
from ckptflow.architectures.qwen import QWEN3
from ckptflow.bindings import Binding, Ignored, Key, Left
from ckptflow.bindings.hf_rope import SHARE, Rope
from ckptflow.bindings.windows import LayerTypes, Period, needs_layers_of
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import DealHeads, Interleave, NegativeExp, Part, Shift, Stack, Transpose, Unflatten
from ckptflow.spec import Settings, Spec, names
from ckptflow.spec.model import FULL, LINEAR
from ckptflow.spec.names import LINEAR_ALPHA, LINEAR_BETA, LINEAR_GATE, LINEAR_K, LINEAR_Q, LINEAR_V

_KERNELS = Stack(names.LINEAR_QK_KERNEL, names.LINEAR_V_KERNEL)


def _by_key_head(spec: Spec, *parts: str) -> Interleave:
    return Interleave(*parts, groups=spec.linear.key_heads)


def _hf_rows(spec: Spec) -> list[Row]:
    return [
        Row("model.layers.{i}.linear_attn.conv1d.weight", Unflatten(_KERNELS, -1, 1)),
        Row("model.layers.{i}.linear_attn.A_log", names.LINEAR_LOG_DECAY),
        Row("model.layers.{i}.linear_attn.dt_bias", names.LINEAR_STEP, "bias"),
        Row("model.layers.{i}.linear_attn.norm.weight", names.LINEAR_NORM),
        Row("model.layers.{i}.linear_attn.out_proj.weight", names.LINEAR_OUT),
        *experts.shared_expert("mlp.shared_expert"),
    ]


def _gguf_rows(spec: Spec, *, is_dealt: bool) -> list[Row]:
    """The graph for Qwen3.5 tiles the key heads where transformers repeats each, so it needs the value heads dealt."""

    def by_value_head(part: Part) -> Part:
        groups = spec.linear.key_heads
        return DealHeads(part, groups, spec.linear.value_heads // groups) if is_dealt else part

    return [
        Row("blk.{i}.attn_qkv.weight", Stack(LINEAR_Q, LINEAR_K, by_value_head(LINEAR_V))),
        Row("blk.{i}.attn_gate.weight", by_value_head(LINEAR_GATE)),
        Row("blk.{i}.ssm_conv1d.weight", Stack(names.LINEAR_QK_KERNEL, by_value_head(names.LINEAR_V_KERNEL))),
        Row("blk.{i}.ssm_beta.weight", by_value_head(LINEAR_BETA)),
        Row("blk.{i}.ssm_alpha.weight", by_value_head(LINEAR_ALPHA)),
        Row("blk.{i}.ssm_a", NegativeExp(by_value_head(names.LINEAR_LOG_DECAY))),
        Row("blk.{i}.ssm_dt.bias", by_value_head(names.LINEAR_STEP), "bias"),
        Row("blk.{i}.ssm_norm.weight", names.LINEAR_NORM),
        Row("blk.{i}.ssm_out.weight", Transpose(by_value_head(Transpose(names.LINEAR_OUT)))),
        Row("blk.{i}.post_attention_norm.weight", Shift(names.MLP_NORM, spec.norms.offset)),
    ]


def _rope_sections(settings: Settings) -> list[int]:
    """How many frequencies each axis of an image gets. llama.cpp leaves unturned any that these do not cover."""
    pairs = settings["rope.dim"] // 2
    return [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]


_HYBRID = QWEN3.variant(
    "qwen3_hybrid",
    family="qwen3_next",
    settings={"norms.offset": 1.0, "attention.gated": True, "experts.shared_is_routed": True},
    hf=Binding(
        "",
        Rope(share=SHARE),
        Period("full_attention_interval", 4, LINEAR),
        LayerTypes(FULL, LINEAR),
        Key("linear_num_key_heads", "linear.key_heads", default=16),
        Key("linear_num_value_heads", "linear.value_heads", default=32),
        Key("linear_key_head_dim", "linear.key_dim", default=128),
        Key("linear_value_head_dim", "linear.value_dim", default=128),
        Key("linear_conv_kernel_dim", "linear.kernel", default=4),
        without=["sliding_window", "layer_types"],
        defaults={"num_attention_heads": 16, "head_dim": 256, SHARE: 0.25},
        tensors=_hf_rows,
        left=[Left(r"mtp\..*", PREDICTION_NOTE)],
    ),
    gguf=Binding(
        "",
        GGUF_PREDICTION_LAYERS,
        needs_layers_of(FULL, LINEAR),
        Period("full_attention_interval", 4, LINEAR),
        Key("ssm.group_count", "linear.key_heads"),
        Key("ssm.time_step_rank", "linear.value_heads"),
        Key("ssm.state_size", "linear.key_dim", "linear.value_dim"),
        Key("ssm.conv_kernel", "linear.kernel"),
        Ignored("ssm.inner_size", lambda settings: settings["linear.value_heads"] * settings["linear.key_dim"]),
        without=[WHOLE_HEADS_TURNED.name],
        left=[LEFT_IN_GGUF],
    ),
)
_HF_EXPERTS = (*qwen_moe.HF_EXPERTS, qwen_moe.HF_SHARED_WIDTH)
_GGUF_EXPERTS = (*experts.GGUF_COUNTS, experts.GGUF_WIDTH, qwen_moe.GGUF_SHARED_WIDTH)
_MOE_DEFAULTS = {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

QWEN3_NEXT = _HYBRID.variant(
    "qwen3_next",
    hf=Binding(
        "Qwen3NextForCausalLM",
        *_HF_EXPERTS,
        experts.HF_NORMALISED,
        qwen_moe.DenseLayers(),
        defaults=_MOE_DEFAULTS
        | {"num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10, "intermediate_size": 5632},
        tensors=lambda spec: [
            Row(
                "model.layers.{i}.linear_attn.in_proj_qkvz.weight",
                _by_key_head(spec, LINEAR_Q, LINEAR_K, LINEAR_V, LINEAR_GATE),
            ),
            Row("model.layers.{i}.linear_attn.in_proj_ba.weight", _by_key_head(spec, LINEAR_BETA, LINEAR_ALPHA)),
        ],
    ),
    gguf=Binding(
        "qwen3next",
        *_GGUF_EXPERTS,
        tensors=lambda spec: [
            Row("blk.{i}.ssm_ba.weight", _by_key_head(spec, LINEAR_BETA, LINEAR_ALPHA)),
            *_gguf_rows(spec, is_dealt=False),
            Row(
                "blk.{i}.ssm_in.weight", _by_key_head(spec, LINEAR_Q, LINEAR_K, LINEAR_V, LINEAR_GATE)
            ),  # in early files
        ],
    ),
)

QWEN3_5 = _HYBRID.variant(
    "qwen3_5_text",
    wrappers={"qwen3_5": {}},
    hf=Binding(
        "Qwen3_5ForCausalLM",
        defaults={"vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4},
        tensors=lambda spec: [
            Row("model.layers.{i}.linear_attn.in_proj_qkv.weight", Stack(LINEAR_Q, LINEAR_K, LINEAR_V)),
            Row("model.layers.{i}.linear_attn.in_proj_z.weight", LINEAR_GATE),
            Row("model.layers.{i}.linear_attn.in_proj_b.weight", LINEAR_BETA),
            Row("model.layers.{i}.linear_attn.in_proj_a.weight", LINEAR_ALPHA),
        ],
    ),
    gguf=Binding(
        "qwen35",
        Ignored("rope.dimension_sections", _rope_sections),
        tensors=lambda spec: _gguf_rows(spec, is_dealt=True),
    ),
)

QWEN3_5_MOE = QWEN3_5.variant(
    "qwen3_5_moe_text",
    wrappers={"qwen3_5_moe": {}},
    hf=Binding(
        "Qwen3_5MoeForCausalLM",
        *_HF_EXPERTS,
        without=["intermediate_size"],
        defaults=_MOE_DEFAULTS | {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
    ),
    gguf=Binding("qwen35moe", *_GGUF_EXPERTS),
)
