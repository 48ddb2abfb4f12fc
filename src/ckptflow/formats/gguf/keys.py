"""Hyper-parameters to and from GGUF's metadata."""

import struct
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.families import Gpt2, Llama
from ckptflow.formats.gguf import rope
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real

ARCHITECTURES = ("llama", "qwen2", "qwen3", "gpt2")
INERT = ("vocab_size", "rope.scaling.finetuned")


class _Keys(msgspec.Struct, omit_defaults=True):
    """Those that follow the architecture's name."""

    context_length: Count
    embedding_length: Count
    block_count: Count
    feed_forward_length: Count
    heads: Count = field(name="attention.head_count")
    kv_heads: Count | None = field(name="attention.head_count_kv", default=None)
    key_length: Count | None = field(name="attention.key_length", default=None)
    value_length: Count | None = field(name="attention.value_length", default=None)
    eps: Real | None = field(name="attention.layer_norm_epsilon", default=None)
    rms_eps: Real | None = field(name="attention.layer_norm_rms_epsilon", default=None)
    rope_dim: Count | None = field(name="rope.dimension_count", default=None)
    rope_theta: Real | None = field(name="rope.freq_base", default=None)
    rope_type: str | None = field(name="rope.scaling.type", default=None)
    rope_factor: Real | None = field(name="rope.scaling.factor", default=None)
    rope_original: Count | None = field(name="rope.scaling.original_context_length", default=None)


def architecture_of(hyper: Gpt2 | Llama) -> str:
    return "gpt2" if isinstance(hyper, Gpt2) else hyper.architecture.replace("mistral", "llama")


def _shortest_decimal(value: Any) -> Any:
    """1e-05 for the float32 nearest to it, so that a round trip gives the config back."""
    if not isinstance(value, float) or not 0 < value < 1e30:
        return value
    short = float(f"{value:.6g}")
    return short if struct.pack("f", short) == struct.pack("f", value) else value


def _read_keys(path: Path, metadata: dict[str, Any], architecture: str) -> _Keys:
    prefix = f"{architecture}."
    fields = {
        key.removeprefix(prefix): _shortest_decimal(value) for key, value in metadata.items() if key.startswith(prefix)
    }
    known = (*_Keys.__struct_encode_fields__, *INERT)
    for key, value in fields.items():
        if key not in known and (not value if key == "attention.causal" else value):
            raise InputError(f"{path}: {prefix}{key} changes the model's function and is not handled")
    return as_type(fields, _Keys, f"{path}: the {architecture} keys")


def read_hyper(path: Path, metadata: dict[str, Any], stored: dict[str, Stored]) -> tuple[str, Gpt2 | Llama]:
    architecture = metadata.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise InputError(f"{path}: unsupported architecture {architecture!r}; known: {', '.join(ARCHITECTURES)}")
    keys = _read_keys(path, metadata, architecture)
    eps = keys.eps if architecture == "gpt2" else keys.rms_eps
    if not eps or "token_embd.weight" not in stored:
        raise InputError(f"{path}: the norm's epsilon or the tensor token_embd.weight is missing")
    shared: dict[str, Any] = {
        "vocab": stored["token_embd.weight"].shape[0],
        "width": keys.embedding_length,
        "layers": keys.block_count,
        "heads": keys.heads,
        "mlp": keys.feed_forward_length,
        "context": keys.context_length,
        "eps": eps,
        "tied": "output.weight" not in stored,
    }
    if architecture == "gpt2":
        return architecture, Gpt2(**shared, activation="gelu_new")
    head_dim, theta = keys.key_length or keys.embedding_length // keys.heads, keys.rope_theta or 10000.0
    if keys.rope_dim not in (None, head_dim):
        raise InputError(f"{path}: rope.dimension_count is not the head size; partial RoPE is not handled")
    scaling = rope.from_keys(path, keys.rope_type, keys.rope_factor, keys.rope_original or keys.context_length)
    if divisors := stored.get(rope.DIVISORS):
        if scaling:
            raise InputError(f"{path}: holds two RoPE scalings, rope.scaling.type and {rope.DIVISORS}")
        scaling = rope.from_divisors(divisors, theta, head_dim)
    return architecture, Llama(
        **shared,
        kv_heads=keys.kv_heads or keys.heads,
        head_dim=head_dim,
        rope_theta=theta,
        rope_scaling=scaling,
        qkv_bias="blk.0.attn_q.bias" in stored,
        out_bias="blk.0.attn_output.bias" in stored,
        mlp_bias="blk.0.ffn_up.bias" in stored,
        qk_norm=architecture == "qwen3",
    )


def write_hyper(hyper: Gpt2 | Llama) -> dict[str, Any]:
    keys = _Keys(hyper.context, hyper.width, hyper.layers, hyper.mlp, hyper.heads)
    if isinstance(hyper, Gpt2):
        keys.eps = hyper.eps
    else:
        keys.rms_eps, keys.kv_heads, keys.rope_theta = hyper.eps, hyper.kv_heads, float(hyper.rope_theta)
        keys.key_length = keys.value_length = keys.rope_dim = hyper.head_dim
        if hyper.rope_type in ("linear", "yarn"):
            keys.rope_type, keys.rope_factor = hyper.rope_type, float(hyper.rope_scaling["factor"])
            keys.rope_original = hyper.rope_scaling.get("original_max_position_embeddings")
    architecture = architecture_of(hyper)
    fields = msgspec.to_builtins(keys) | {"vocab_size": hyper.vocab}
    general = {"general.architecture": architecture}
    return general | {f"{architecture}.{key}": value for key, value in fields.items()}
