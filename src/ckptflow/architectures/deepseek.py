"""DeepSeek-V3: latent attention, a few dense layers, then experts chosen by sigmoid scores from the best groups."""

from math import isclose
from typing import Literal

from ckptflow.architectures import experts
from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, LEFT_IN_HF, WHOLE_HEADS_TURNED
from ckptflow.bindings import Binding, Fixed, Ignored, Key, Only, Require, UnhandledError
from ckptflow.bindings.gguf_rope import YarnKey
from ckptflow.bindings.hf_rope import Rope, kind_of
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Interleave, TransposeHeads, Unflatten
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings, Spec, names
from ckptflow.spec.parts import Size
from ckptflow.spec.rope import Yarn, yarn_mscale

_GATING = {1: "softmax", 2: "sigmoid"}  # llama.cpp's numbers


class Groups(KeyRow):
    """To use every group is to have none, which is the only way that llama.cpp takes it."""

    def __init__(self, groups: str, used: str) -> None:
        self.name, self.names = groups, (groups, used)
        self.carries = {"routing.groups": groups, "routing.groups_used": used}

    def read(self, config: Config, settings: Settings) -> None:
        groups, used = (as_type(config.get(name) or 1, Count, name) for name in self.names)
        if used < groups:
            settings.update(zip(self.carries, (groups, used), strict=True))

    def write(self, settings: Settings) -> Config:
        return {name: settings[path] for path, name in self.carries.items()}


def _enough_in_groups(settings: Settings) -> str | None:
    """Otherwise each program breaks the ties among the excluded experts in its own way."""
    within = settings["experts.count"] // settings["routing.groups"] * settings["routing.groups_used"]
    if (used := settings["experts.used"]) > within:
        return f"num_experts_per_tok is {used}, but the topk_group groups hold only {within} experts"
    return None


def _dense_layers(name: str) -> Key:
    return Key(
        name,
        "experts.dense_layers",
        kind=Size,
        read=lambda count, settings: tuple(range(min(count, settings["layers"]))),
        write=lambda layers, settings: len(layers),
    )


def _shared_experts(name: str) -> Key:
    return Key(
        name,
        "experts.shared_width",
        read=lambda count, settings: count * settings["experts.width"],
        write=lambda width, settings: width // settings["experts.width"],
    )


# GLM-4.5 took these over.
ROUTING = {"routing.scores": "sigmoid", "routing.biased_choice": True, "routing.normalised": False}
HF_EXPERTS = (
    Key("n_routed_experts", "experts.count", aliases=("num_local_experts",)),
    experts.HF_USED,
    experts.HF_WIDTH,
    experts.HF_NORMALISED,
    _shared_experts("n_shared_experts"),
    _dense_layers("first_k_dense_replace"),
    Key("routed_scaling_factor", "routing.scale"),
    Groups("n_group", "topk_group"),
)
HF_DEFAULTS = {"n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": True}


def gguf_experts(usual_gating: int) -> tuple[KeyRow, ...]:
    return (
        *experts.GGUF_COUNTS,
        experts.GGUF_WIDTH,
        _shared_experts("expert_shared_count"),
        _dense_layers("leading_dense_block_count"),
        Key("expert_weights_norm", "routing.normalised"),
        Key("expert_weights_scale", "routing.scale"),
        Key(
            "expert_gating_func",
            "routing.scores",
            default=usual_gating,
            kind=Literal[1, 2],
            read=lambda number, settings: _GATING[number],
            write=lambda scores, settings: 2 if scores == "sigmoid" else 1,
        ),
        Groups("expert_group_count", "expert_group_used_count"),
        Require("groups", _enough_in_groups),
    )


class HfRope(Rope):
    def read(self, config: Config, settings: Settings) -> None:
        given = self.parameters(config)
        if given.get("mscale_all_dim") and kind_of(given) not in ("default", "yarn"):
            raise UnhandledError(
                "rope_scaling has mscale_all_dim, which scales the scores, and is handled only with yarn"
            )
        super().read(config, settings)


def _scale(settings: Settings) -> float:
    """Yarn's `mscale_all_dim` scales the scores of whole heads."""
    yarn = settings["rope.scaling"]
    mscale = yarn_mscale(yarn.factor, yarn.mscale_all_dim or 0) if isinstance(yarn, Yarn) else 1.0
    return float(mscale**2 * settings["attention.head_dim"] ** -0.5)


def _scores_as_llama_cpp(settings: Settings) -> str | None:
    """It also multiplies the scores by yarn's amplitude, and by the usual one if the scaling is linear."""
    scaling = settings["rope.scaling"]
    amplitude = scaling.amplitude if isinstance(scaling, Yarn) else yarn_mscale(scaling.factor) if scaling else 1.0
    if not isclose(amplitude, 1):
        return "rope_scaling is not yarn with equal mscale and mscale_all_dim, so llama.cpp would scale scores wrongly"
    return None


def _rank_as_llama_cpp(settings: Settings) -> str | None:
    """It takes any model with as many layers as DeepSeek-V2-Lite, or two others like it, for that one."""
    layers, rank = settings["layers"], settings["latent.q_rank"]
    if rank and (layers in (26, 27) or (layers, settings["vocab"]) == (48, 128256)):
        return f"q_lora_rank is {rank}, and llama.cpp takes a model of {layers} layers to have none"
    return None


def _keys_and_values(spec: Spec) -> Interleave:
    return Interleave(names.K_UP, names.V_UP, groups=spec.attention.heads)


DEEPSEEK_V3 = DECODER.variant(
    "deepseek_v3",
    family="deepseek",
    ships_code=True,
    settings=ROUTING | {"attention.scale": _scale},
    hf=Binding(
        "DeepseekV3ForCausalLM",
        *HF_EXPERTS,
        HfRope(),
        ATTENTION_BIAS,
        Key("q_lora_rank", "latent.q_rank"),
        Key("kv_lora_rank", "latent.kv_rank", default=512, kind=Count),
        Key("v_head_dim", "latent.value_dim", default=128, kind=Count),
        Key("qk_rope_head_dim", "rope.dim", default=64),
        Key(
            "qk_nope_head_dim",
            "attention.head_dim",
            default=128,
            read=lambda size, settings: size + settings["rope.dim"],
            write=lambda size, settings: size - settings["rope.dim"],
        ),
        Key("rope_interleave", "rope.interleaved", default=True),
        # The published code obeys these three, and so do other programs.
        Only("scoring_func", "sigmoid", is_written=True),
        Only("topk_method", "noaux_tc", is_written=True),
        Only("moe_layer_freq", 1, is_written=True),
        Ignored("num_key_value_heads", lambda settings: settings["attention.heads"]),
        without=["head_dim"],
        defaults=HF_DEFAULTS
        | {
            "vocab_size": 129280,
            "hidden_size": 7168,
            "intermediate_size": 18432,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "max_position_embeddings": 4096,
            "q_lora_rank": 1536,
            "n_routed_experts": 256,
            "moe_intermediate_size": 2048,
            "first_k_dense_replace": 3,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
        },
        tensors=lambda spec: [
            Row("model.layers.{i}.self_attn.q_a_proj.*", names.Q_DOWN),
            Row("model.layers.{i}.self_attn.q_a_layernorm.weight", names.Q_DOWN_NORM),
            *([Row("model.layers.{i}.self_attn.q_b_proj.weight", names.Q)] if spec.latent.q_rank else []),
            Row("model.layers.{i}.self_attn.kv_a_proj_with_mqa.*", names.KV_DOWN),
            Row("model.layers.{i}.self_attn.kv_a_layernorm.weight", names.KV_DOWN_NORM),
            Row("model.layers.{i}.self_attn.kv_b_proj.weight", _keys_and_values(spec)),
            *experts.shared_expert("mlp.shared_experts"),
        ],
        left=[LEFT_IN_HF],
    ),
    gguf=Binding(
        "deepseek2",
        *gguf_experts(usual_gating=1),
        Key(
            "attention.q_lora_rank",
            "latent.q_rank",
            kind=Size,
            read=lambda rank, settings: rank or None,
            write=lambda rank, settings: rank or 0,
        ),
        Key("attention.kv_lora_rank", "latent.kv_rank"),
        # llama.cpp attends to the short vector itself, as one K/V head. Early files have the true sizes in its keys.
        Ignored("attention.head_count_kv", 1),
        Key(
            "attention.key_length",
            "attention.head_dim",
            write=lambda _, settings: settings["latent.kv_rank"] + settings["rope.dim"],
        ),
        Key("attention.value_length", "latent.value_dim", write=lambda _, settings: settings["latent.kv_rank"]),
        Key("attention.key_length_mla", "attention.head_dim"),
        Key("attention.value_length_mla", "latent.value_dim"),
        YarnKey(
            "yarn_log_multiplier",
            lambda tenth: dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 9)),
            lambda yarn: yarn.mscale_all_dim / 10 if yarn.mscale_all_dim else None,
        ),
        Require("rope.scaling", _scores_as_llama_cpp),
        Require("latent.q_rank", _rank_as_llama_cpp),
        Fixed("latent.eps", lambda settings: settings["norms.eps"]),
        Fixed("rope.interleaved", True),
        without=[WHOLE_HEADS_TURNED.name],
        tensors=lambda spec: [
            Row("blk.{i}.attn_q_a.weight", names.Q_DOWN),
            Row("blk.{i}.attn_q_a_norm.weight", names.Q_DOWN_NORM),
            *([Row("blk.{i}.attn_q_b.weight", names.Q)] if spec.latent.q_rank else []),
            Row("blk.{i}.attn_kv_a_mqa.weight", names.KV_DOWN),
            Row("blk.{i}.attn_kv_a_norm.weight", names.KV_DOWN_NORM),
            Row(
                "blk.{i}.attn_k_b.weight",
                Unflatten(TransposeHeads(names.K_UP, spec.attention.heads), -1, spec.latent.kv_rank),
            ),
            Row("blk.{i}.attn_v_b.weight", Unflatten(names.V_UP, spec.attention.heads, -1)),
            Row("blk.{i}.attn_kv_b.weight", _keys_and_values(spec)),  # in early files
        ],
    ),
)
