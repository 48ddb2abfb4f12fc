"""The architectures that have been held against mlx-lm, each with what its model file there does differently."""

from ckptflow.architectures.decoder import PLAIN_HEAD_DIM, UNTIED
from ckptflow.bindings import Binding, Fixed, Ignored, Key
from ckptflow.bindings.hf_rope import SHARE
from ckptflow.bindings.windows import last_of_every
from ckptflow.formats.mlx import limits, tensors
from ckptflow.formats.mlx.limits import layers_of, period
from ckptflow.formats.mlx.model_file import ModelFile
from ckptflow.formats.mlx.rope import TRUNCATED_YARN, UNSCALED_ROPE, RopeParameters
from ckptflow.spec.model import CONV, FULL, LINEAR, SLIDING

_WINDOW = ("sliding_window", "layer_types")
_TIED = Fixed("tied", True)
_UNSCALED_LOCAL_ROPE = Fixed("local_rope.scaling", None)
_SPARSE_MOE, _UNDER_MODEL = {r"\.mlp\.": ".block_sparse_moe."}, {r"^transformer\.": "model."}
_GRANITE_EIGHT_BITS = r"self_attn\.o_proj|(switch_)?mlp\.down_proj|lm_head"
_ROUTERS = r"mlp\.gate|shared_expert_gate"


def _qwen_hybrid(name: str, *, is_wrapped: bool) -> ModelFile:
    keys = period("full_attention_interval", LINEAR), layers_of(LINEAR, FULL), limits.LOOKS_BACK
    rope = [RopeParameters(share=SHARE)] if is_wrapped else []
    binding = Binding(name, *keys, *rope, without=["layer_types"], tensors=tensors.qwen_hybrid)
    return ModelFile(binding, eight_bits=_ROUTERS, unquantised="conv1d", is_wrapped=is_wrapped)


_ALL = (
    ModelFile(Binding("llama")),
    ModelFile(Binding("mistral", without=_WINDOW)),
    ModelFile(Binding("ministral3", without=_WINDOW)),
    ModelFile(Binding("mixtral", UNSCALED_ROPE, without=[*_WINDOW, "head_dim"]), renames=_SPARSE_MOE),
    ModelFile(Binding("smollm3", layers_of(FULL))),
    ModelFile(Binding("qwen2", without=[*_WINDOW, "head_dim"])),
    ModelFile(Binding("qwen3", without=[*_WINDOW, "attention_bias"])),
    ModelFile(
        Binding(
            "qwen2_moe",
            UNSCALED_ROPE,
            UNTIED,
            without=[*_WINDOW, "head_dim", "qkv_bias", "norm_topk_prob", "mlp_only_layers"],
        )
    ),
    ModelFile(Binding("qwen3_moe", UNSCALED_ROPE, without=[*_WINDOW, "attention_bias"]), eight_bits=_ROUTERS),
    _qwen_hybrid("qwen3_next", is_wrapped=False),
    _qwen_hybrid("qwen3_5_text", is_wrapped=True),
    _qwen_hybrid("qwen3_5_moe_text", is_wrapped=True),
    ModelFile(Binding("olmo2")),
    ModelFile(
        Binding(
            "olmo3",
            Fixed("local_rope.theta", lambda settings: settings["rope.theta"]),
            _UNSCALED_LOCAL_ROPE,
            layers_of(SLIDING, FULL),
        )
    ),
    ModelFile(Binding("granite", without=["head_dim"]), eight_bits=_GRANITE_EIGHT_BITS),
    ModelFile(
        Binding("granitemoe", without=["head_dim"]),
        renames=_SPARSE_MOE,
        eight_bits=rf"{_GRANITE_EIGHT_BITS}|router\.layer",
    ),
    ModelFile(
        Binding(
            "gemma2",
            Key("attn_logit_softcapping", "attention.softcap", default=50.0),
            Key("final_logit_softcapping", "logit_softcap", default=30.0),
            UNSCALED_ROPE,
            _TIED,
            without=[*_WINDOW, "attention_bias"],
        )
    ),
    ModelFile(
        Binding(
            "gemma3_text",
            period("sliding_window_pattern"),
            _UNSCALED_LOCAL_ROPE,
            without=["layer_types", "attention_bias", "final_logit_softcapping"],
            notes=limits.note_on_embedding_scale,
        )
    ),
    ModelFile(
        Binding("gemma4_text", limits.GEMMA4_KV_HEADS, without=["attention_bias"]),
        renames={r"\.mlp\.switch_mlp\.": ".experts.switch_glu."},
        eight_bits=r"router\.proj",
    ),
    ModelFile(Binding("phi3", *limits.LONGROPE, without=[*_WINDOW, "head_dim"])),
    ModelFile(
        Binding(
            "gpt_oss",
            Fixed("attention.qkv_bias", True),
            Fixed("attention.out_bias", True),
            UNTIED,
            layers_of(SLIDING, FULL),
            limits.NO_DYNAMIC_ROPE,
            without=["swiglu_alpha", "swiglu_limit", TRUNCATED_YARN.name],
            notes=limits.note_on_yarn,
        ),
        renames={r"\.switch_mlp\.": ".experts."},
        eight_bits="router",
    ),
    ModelFile(
        Binding(
            "deepseek_v3",
            Fixed("rope.interleaved", True),
            UNTIED,
            *limits.GROUPED_EXPERTS,
            limits.DEEPSEEK_LAYERS,
            tensors=tensors.latent_heads,
            notes=limits.note_on_groups,
        ),
        unquantised=_ROUTERS,
    ),
    ModelFile(Binding("glm4", UNSCALED_ROPE, UNTIED)),
    ModelFile(
        Binding("glm4_moe", UNSCALED_ROPE, UNTIED, *limits.GROUPED_EXPERTS, notes=limits.note_on_groups),
        unquantised=_ROUTERS,
    ),
    ModelFile(
        Binding(
            "llama4_text",
            Fixed("nope_layers", lambda settings: last_of_every(4, settings)),
            Fixed("experts.used", 1),
            UNTIED,
            layers_of(FULL),
            limits.LLAMA4_CHUNKS,
            limits.LLAMA4_EPS,
            without=["moe_layers", "layer_types"],
            notes=limits.note_on_qk_norm,
        ),
        renames={r"\.mlp\.switch_mlp\.": ".feed_forward.experts."},
        is_wrapped=True,
    ),
    ModelFile(
        Binding(
            "cohere2", period("sliding_window_pattern"), UNSCALED_ROPE, _TIED, PLAIN_HEAD_DIM, without=["layer_types"]
        )
    ),
    ModelFile(
        Binding(
            "lfm2",
            Ignored("block_dim", lambda settings: settings["width"]),
            UNSCALED_ROPE,
            _TIED,
            layers_of(CONV, FULL),
            limits.LOOKS_BACK,
            without=["head_dim"],
            tensors=tensors.short_convolution,
        ),
        unquantised=r"conv\.conv",
    ),
    ModelFile(
        Binding(
            "gpt2",
            _TIED,
            without=["n_inner", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"],
            tensors=tensors.gpt2_linear_layers,
        ),
        renames=_UNDER_MODEL,
    ),
    ModelFile(
        Binding(
            "gpt_neox",
            Key("hidden_act", "mlp.activation"),  # ignored there, but it is needed for the way back
            limits.EITHER_GELU,
            UNSCALED_ROPE,
            UNTIED,
            without=["intermediate_size", "attention_bias"],
            notes=limits.note_on_gelu,
        ),
        renames={r"^gpt_neox\.layers\.": "model.h.", r"^gpt_neox\.|^(?=embed_out)": "model."},
    ),
    ModelFile(Binding("gptj", UNTIED, without=["n_inner"]), renames=_UNDER_MODEL),
)
MODEL_FILES = {found.architecture.name: found for found in _ALL}
MODEL_FILES["codegen"] = MODEL_FILES["gptj"]
