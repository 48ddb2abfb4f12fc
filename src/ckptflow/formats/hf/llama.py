"""transformers' LLaMA, Mistral, Qwen2 and Qwen3, which share their tensor names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.stored import MAX_TENSORS
from ckptflow.errors import InputError
from ckptflow.families import Hyper, Llama
from ckptflow.families.base import (
    ATTENTION_NORM,
    DOWN,
    EMBEDDING,
    FINAL_NORM,
    GATE,
    HEAD,
    K_NORM,
    MLP_NORM,
    OUT,
    Q_NORM,
    UP,
    K,
    Q,
    V,
)
from ckptflow.families.llama import llama3_scaling
from ckptflow.formats.hf.config import UnhandledError, activation, refuse_unhandled
from ckptflow.plan.layout import Layout, Row
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real

_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "layer_types": None,
    "attention_bias": False,
}
# Where an architecture's defaults differ from `_Config`'s. An optional feature counts only where it is listed.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": False, "mlp_bias": False},
    "mistral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_OPTIONAL = ("attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


class _Config(msgspec.Struct):
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: Real = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Real | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: Count | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: list[str] | None = None


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Real | None = None
    partial_rotary_factor: Real | None = None
    factor: Real | None = None
    low_freq_factor: Real | None = None
    high_freq_factor: Real | None = None
    original_max_position_embeddings: Count | None = None


def layout(hyper: Hyper) -> Layout:
    return Layout(
        hyper,
        Row("model.embed_tokens.weight", EMBEDDING),
        Row("model.layers.{i}.input_layernorm.weight", ATTENTION_NORM),
        Row("model.layers.{i}.self_attn.q_proj.*", Q),
        Row("model.layers.{i}.self_attn.k_proj.*", K),
        Row("model.layers.{i}.self_attn.v_proj.*", V),
        Row("model.layers.{i}.self_attn.q_norm.weight", Q_NORM),
        Row("model.layers.{i}.self_attn.k_norm.weight", K_NORM),
        Row("model.layers.{i}.self_attn.o_proj.*", OUT),
        Row("model.layers.{i}.post_attention_layernorm.weight", MLP_NORM),
        Row("model.layers.{i}.mlp.gate_proj.*", GATE),
        Row("model.layers.{i}.mlp.up_proj.*", UP),
        Row("model.layers.{i}.mlp.down_proj.*", DOWN),
        Row("model.norm.weight", FINAL_NORM),
        Row("lm_head.weight", HEAD),
        buffers=r"(.*\.)?rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)",
    )


def _read_rope(path: Path, config: _Config) -> tuple[float, dict[str, Any]]:
    """The base and the scaling, with the precedence that transformers 5 gives the two spellings."""
    given = config.rope_scaling or config.rope_parameters or {}
    rope = as_type(given, _Rope, f"{path}: rope_scaling")
    kind, theta = rope.rope_type or rope.type, rope.rope_theta or config.rope_theta or 10000.0
    if rope.partial_rotary_factor not in (None, 1) or any(isinstance(value, dict) for value in given.values()):
        raise UnhandledError("partial_rotary_factor or RoPE settings by layer type are not handled")
    if kind == "default":
        return theta, {}
    if kind not in ("linear", "dynamic", "llama3", "yarn") or not rope.factor:
        raise UnhandledError(f"rope_scaling {given} is not handled")
    original = (
        config.original_max_position_embeddings
        or rope.original_max_position_embeddings
        or config.max_position_embeddings
    )
    if kind == "llama3":
        if not rope.low_freq_factor or not rope.high_freq_factor or rope.low_freq_factor >= rope.high_freq_factor:
            raise InputError(f"{path}: llama3 rope_scaling needs a low_freq_factor below its high_freq_factor")
        return theta, llama3_scaling(rope.factor, rope.low_freq_factor, rope.high_freq_factor, original)
    scaling = {"rope_type": kind, "factor": rope.factor}
    if kind == "yarn":
        tuning = {key: value for key, value in given.items() if key not in _Rope.__struct_fields__}
        scaling |= tuning | {"original_max_position_embeddings": original}
    return theta, scaling


def _window_layers(config: _Config) -> tuple[int, ...]:
    if not {*(config.layer_types or ())} <= {"full_attention", "sliding_attention"}:
        raise UnhandledError("layer_types names a kind of attention that is not handled")
    if not config.sliding_window or not config.use_sliding_window:
        return ()
    if config.layer_types:
        return tuple(i for i, kind in enumerate(config.layer_types) if kind == "sliding_attention")
    return tuple(range(max(0, config.max_window_layers), min(config.num_hidden_layers, MAX_TENSORS)))


def read_hyper(path: Path, fields: dict[str, Any]) -> Llama:
    model_type = fields["model_type"]
    defaults = DEFAULTS[model_type]
    handled = [key for key in _Config.__struct_fields__ if key not in _OPTIONAL or key in defaults]
    config = as_type(defaults | {key: fields[key] for key in handled if key in fields}, _Config, path)
    # Left over in models that were made from a Qwen or a Mistral. A window as long as the context hides nothing.
    is_idle = isinstance(window := fields.get("sliding_window"), int) and window >= config.max_position_embeddings
    leftovers = ["max_window_layers", *(["sliding_window"] if is_idle else [])]
    refuse_unhandled(fields, handled + leftovers, config.tie_word_embeddings)
    theta, scaling = _read_rope(path, config)
    window_layers = _window_layers(config)
    return Llama(
        vocab=config.vocab_size,
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        mlp=config.intermediate_size,
        context=config.max_position_embeddings,
        eps=config.rms_norm_eps,
        activation=activation(config.hidden_act),
        tied=config.tie_word_embeddings,
        rope_theta=theta,
        rope_scaling=scaling,
        qkv_bias=config.attention_bias or model_type == "qwen2",
        out_bias=config.attention_bias and model_type != "qwen2",
        mlp_bias=config.mlp_bias,
        qk_norm=model_type == "qwen3",
        window=config.sliding_window if window_layers else None,
        window_layers=window_layers,
    )


def obstacles(hyper: Llama) -> Iterator[str]:
    """Other formats can mix features that no one class of transformers has together."""
    fits = {
        "llama": hyper.qkv_bias == hyper.out_bias,
        "mistral": not hyper.has_bias and (not hyper.is_windowed or len(hyper.window_layers) == hyper.layers),
        "qwen2": not hyper.mlp_bias,
        "qwen3": not hyper.mlp_bias and hyper.qkv_bias == hyper.out_bias,
    }
    if not fits[hyper.architecture]:
        yield "no architecture of transformers has this mix of attention_bias, mlp_bias, q_norm and sliding_window"


def write_config(hyper: Llama, model_type: str, source: dict[str, Any]) -> dict[str, Any]:
    features = {
        "attention_bias": hyper.out_bias,
        "mlp_bias": hyper.mlp_bias,
        "sliding_window": hyper.window,
        "use_sliding_window": bool(hyper.window),
        "max_window_layers": min(hyper.window_layers, default=hyper.layers),
        "layer_types": [f"{'sliding' if i in hyper.window_layers else 'full'}_attention" for i in range(hyper.layers)],
    }
    # Only the older spelling of RoPE: transformers 4 ignores `rope_parameters`, and 5 reads both.
    return {
        **{key: value for key, value in source.items() if key != "rope_parameters"},
        **{key: value for key, value in features.items() if key in DEFAULTS[model_type]},
        "hidden_size": hyper.width,
        "intermediate_size": hyper.mlp,
        "num_hidden_layers": hyper.layers,
        "num_attention_heads": hyper.heads,
        "num_key_value_heads": hyper.kv_heads,
        "head_dim": hyper.head_dim,
        "hidden_act": hyper.activation,
        "max_position_embeddings": hyper.context,
        "rms_norm_eps": hyper.eps,
        "rope_theta": hyper.rope_theta,
        "rope_scaling": hyper.rope_scaling or None,
    }
