"""`model_config.yaml`. LitGPT has one class for every architecture, so these keys are the format's own."""

from math import nextafter
from typing import Literal

import msgspec

from ckptflow.bindings import Binding, Key, Only, Require, UnhandledError
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.plan.ops import round_up
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING
from ckptflow.spec.rope import Linear, Llama3

INERT = ("hf_config", "n_topk_groups", "n_topk_scores_per_group", "norm_topk_prob")  # without expert groups
_GELUS = {"none": "gelu", "tanh": "gelu_new"}


def _biased_experts(settings: Settings) -> str | None:
    is_biased = settings["experts.count"] and settings["attention.out_bias"]
    return "attention has an output bias, and LitGPT would then give every expert a bias too" if is_biased else None


class _MlpKeys(msgspec.Struct):
    mlp_class_name: Literal["GptNeoxMLP", "LLaMAMLP", "GemmaMLP", "LLaMAMoE"] = "GptNeoxMLP"
    gelu_approximate: Literal["none", "tanh"] = "none"


class _MlpClass(KeyRow):
    """The class decides the gate and the activation, and whether the keys on experts count."""

    name, names = "mlp_class_name", _MlpKeys.__struct_fields__
    carries = {"mlp.gated": name, "mlp.activation": name}

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _MlpKeys, self.name)
        settings["mlp.gated"] = keys.mlp_class_name != "GptNeoxMLP"
        settings["mlp.activation"] = "silu" if "LLaMA" in keys.mlp_class_name else _GELUS[keys.gelu_approximate]
        if keys.mlp_class_name != "LLaMAMoE":
            settings["experts.count"] = settings["experts.used"] = 0

    def write(self, settings: Settings) -> Config:
        form = next((form for form, name in _GELUS.items() if name == settings["mlp.activation"]), None)
        if settings["experts.count"] or (settings["mlp.gated"] and not form):
            return {self.name: "LLaMAMoE" if settings["experts.count"] else "LLaMAMLP"}
        return {self.name: "GemmaMLP" if settings["mlp.gated"] else "GptNeoxMLP", "gelu_approximate": form or "none"}


class _Sizes(msgspec.Struct):
    vocab_size: Count = 50254
    padding_multiple: Count = 512
    padded_vocab_size: Count | None = None


class _Vocabulary(KeyRow):
    """What transformers calls the vocabulary is LitGPT's padded one."""

    name, names = "vocab_size", _Sizes.__struct_fields__

    def read(self, config: Config, settings: Settings) -> None:
        sizes = as_type(config, _Sizes, self.name)
        settings["vocab"] = sizes.padded_vocab_size or round_up(sizes.vocab_size, sizes.padding_multiple)

    def write(self, settings: Settings) -> Config:
        return msgspec.structs.asdict(_Sizes(settings["vocab"], padded_vocab_size=settings["vocab"]))


class _Adjustments(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    factor: Real
    low_freq_factor: Real | None = None
    high_freq_factor: Real | None = None
    original_max_seq_len: Count | None = None


class _RopeKeys(msgspec.Struct):
    rope_condense_ratio: Count = 1
    rope_adjustments: _Adjustments | None = None


class _RopeScaling(KeyRow):
    name, names = "rope_adjustments", _RopeKeys.__struct_fields__

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _RopeKeys, self.name)
        factor, low, high, original = msgspec.structs.astuple(keys.rope_adjustments or _Adjustments(1.0))
        if low and high and original and low < high and keys.rope_condense_ratio == 1:
            settings["rope.scaling"] = Llama3(factor, low, high, original)
        elif low or high:
            raise UnhandledError("rope_adjustments is neither linear nor a whole llama3 scaling")
        elif keys.rope_adjustments or keys.rope_condense_ratio != 1:
            settings["rope.scaling"] = Linear(factor * keys.rope_condense_ratio)

    def write(self, settings: Settings) -> Config:
        scaling = settings["rope.scaling"]  # LitGPT's yarn is not that of the other formats
        adjustments = _Adjustments(*msgspec.structs.astuple(scaling)) if isinstance(scaling, Linear | Llama3) else None
        return dict(msgspec.to_builtins(_RopeKeys(rope_adjustments=adjustments)))


def _sliding_flags(types: tuple[str, ...], settings: Settings) -> list[int] | None:
    return [int(kind == SLIDING) for kind in types] if SLIDING in types and settings["attention.window"] else None


def _layer_types(flags: list[int], settings: Settings) -> tuple[str, ...]:
    return tuple(SLIDING if flag and settings["attention.window"] else FULL for flag in flags[: settings["layers"]])


class _LocalRopeKeys(msgspec.Struct):
    rope_local_base_freq: Real | None = None
    rope_indices: list[int] | None = None
    rope_condense_ratio: Count = 1


class _LocalRope(KeyRow):
    """A second RoPE, which the adjustments do not touch. We handle it where just the sliding layers take it."""

    name, names = "rope_local_base_freq", ("rope_local_base_freq", "rope_indices")

    def read(self, config: Config, settings: Settings) -> None:
        keys, sliding = as_type(config, _LocalRopeKeys, self.name), _sliding_flags(settings["layer_types"], settings)
        if not keys.rope_local_base_freq:
            return
        flags = (keys.rope_indices or [1] * settings["layers"])[: settings["layers"]]
        if flags != (sliding or [0] * settings["layers"]) or keys.rope_condense_ratio != 1:
            raise UnhandledError("rope_indices are not those of the sliding layers, which is not handled")
        settings["local_rope.theta"], settings["local_rope.scaling"] = keys.rope_local_base_freq, None

    def write(self, settings: Settings) -> Config:
        is_its_own = any(settings[f"local_rope.{key}"] != settings[f"rope.{key}"] for key in ("theta", "scaling"))
        flags = _sliding_flags(settings["layer_types"], settings)
        return {self.name: settings["local_rope.theta"], "rope_indices": flags} if is_its_own and flags else {}


def _rotary_share(dim: int, settings: Settings) -> float:
    share: float = dim / settings["attention.head_dim"]
    return share if int(share * settings["attention.head_dim"]) == dim else nextafter(share, 1)


def _scores_scalar(scale: float, settings: Settings) -> float | None:
    scalar = round(scale**-2) if abs(scale**-2 - round(scale**-2)) < 1e-4 else scale**-2
    return None if scalar == settings["attention.head_dim"] else scalar


def _either(name: str, path: str, values: dict[str, str], default: str) -> Key:
    """`values` gives the setting for each word that the key takes."""
    words = {setting: word for word, setting in values.items()}
    return Key(
        name,
        path,
        default=default,
        kind=Literal[tuple(values)],
        read=lambda word, settings: values[word],
        write=lambda setting, settings: words.get(setting, default),
    )


KEYS = Binding(
    "litgpt",
    Key(
        "name",
        "norms.offset",
        kind=str,
        read=lambda name, settings: float("Gemma" in name),
        write=lambda offset, settings: "Gemma" if offset else "",
    ),
    _Vocabulary(),
    Key("block_size", "context", default=4096),
    Key("n_layer", "layers", default=16),
    Key("n_embd", "width", default=4096),
    Key("parallel_residual", "parallel_residual", default=True),
    Key(
        "scale_embeddings",
        "embedding_scale",
        kind=bool,
        read=lambda is_on, settings: settings["width"] ** 0.5 if is_on else 1.0,
        write=lambda scale, settings: scale != 1,
    ),
    Key("final_logit_softcapping", "logit_softcap"),
    _either("norm_class_name", "norms.kind", {"RMSNorm": "rms", "LayerNorm": "layer"}, "LayerNorm"),
    Key("norm_eps", "norms.eps", default=1e-5),
    Key("norm_1", "norms.before_attention"),
    Key("post_attention_norm", "norms.after_attention"),
    Key("norm_2", "norms.before_mlp"),
    Key("post_mlp_norm", "norms.after_mlp"),
    Key("n_head", "attention.heads", default=32),
    Key("head_size", "attention.head_dim"),
    Key("n_query_groups", "attention.kv_heads"),
    Key(
        "attention_scores_scalar",
        "attention.scale",
        read=lambda scalar, settings: scalar**-0.5,
        write=_scores_scalar,
    ),
    Key("attention_logit_softcapping", "attention.softcap"),
    _either("norm_qk_type", "attention.qk_norm", {"default": "per head", "olmo2": "over all heads"}, "default"),
    Key(
        "norm_qk",
        "attention.qk_norm",
        default=False,
        kind=bool,
        read=lambda is_on, settings: settings["attention.qk_norm"] if is_on else None,
        write=lambda kind, settings: bool(kind),
    ),
    Key("intermediate_size", "mlp.width"),
    Key("moe_intermediate_size", "experts.width", write=lambda width, s: width if s["experts.count"] else None),
    Key("n_expert", "experts.count"),
    Key("n_expert_per_token", "experts.used"),
    Only("routed_scaling_factor", 1.0),
    _MlpClass(),
    Key("bias", "attention.out_bias", "mlp.bias", default=True),
    Require("unbiased experts", _biased_experts),
    Key("attn_bias", "attention.qkv_bias", default=False, read=lambda is_on, settings: is_on or settings["mlp.bias"]),
    Key("sliding_window_size", "attention.window"),
    Key("sliding_window_indices", "layer_types", kind=list[int], read=_layer_types, write=_sliding_flags),
    Key(
        "rotary_percentage",
        "rope.dim",
        default=0.25,
        kind=Real,
        read=lambda share, settings: int(share * settings["attention.head_dim"]),
        write=_rotary_share,
    ),
    Key("rope_base", "rope.theta", write=lambda theta, settings: int(theta) if theta % 1 == 0 else theta),
    _RopeScaling(),
    _LocalRope(),
)
