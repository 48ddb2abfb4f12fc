"""LitGPT: `lit_model.pth` and `model_config.yaml`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError
from ckptflow.families import Llama
from ckptflow.families.base import (
    ATTENTION_NORM,
    DOWN,
    EMBEDDING,
    FINAL_NORM,
    GATE,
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
from ckptflow.formats import obstacles as lacks
from ckptflow.formats.base import Claim, Format, canonical_tensors, check_hyper, only_file, refuse_derived_weights
from ckptflow.formats.litgpt.tokenizer import export
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Interleave, Stack, round_up
from ckptflow.plan.output import Plan, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.documents import as_type, read_mapping
from ckptflow.records.settings import Count, Overrides, Real, Target

FILE, CONFIG = "lit_model.pth", "model_config.yaml"
# What makes LitGPT's one model class a LLaMA: field -> (our value, its default).
LLAMA_SWITCHES = {
    "norm_class_name": ("RMSNorm", "LayerNorm"),
    "mlp_class_name": ("LLaMAMLP", "GptNeoxMLP"),
    "parallel_residual": (False, True),
    "rotary_percentage": (1.0, 0.25),
}
# Any field not named in this file must be off; these are off at another value.
NEUTRAL = {"norm_qk_type": "default", "norm_1": True, "norm_2": True, "routed_scaling_factor": 1.0}
INERT = ("hf_config", "gelu_approximate")


class _Adjustments(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    factor: Real
    low_freq_factor: Real | None = None
    high_freq_factor: Real | None = None
    original_max_seq_len: Count | None = None


class _Config(msgspec.Struct, kw_only=True):
    name: str = ""
    block_size: Count = 4096
    n_layer: Count = 16
    n_embd: Count = 4096
    n_head: Count = 32
    head_size: Count | None = None
    n_query_groups: Count | None = None
    intermediate_size: Count
    vocab_size: Count = 50254
    padding_multiple: Count = 512
    padded_vocab_size: Count | None = None
    norm_eps: Real = 1e-5
    norm_qk: bool = False
    bias: bool = True
    attn_bias: bool = False
    sliding_window_size: Count | None = None
    sliding_window_indices: list[int] | None = None
    rope_base: Real = 10000
    rope_condense_ratio: Count = 1
    rope_adjustments: _Adjustments | None = None


def layout(hyper: Llama, grouped_qkv: bool = False) -> Layout:
    return Layout(
        hyper,
        Row("transformer.wte.weight", EMBEDDING),
        Row("transformer.h.{i}.norm_1.weight", ATTENTION_NORM),
        Row("transformer.h.{i}.attn.attn.*", Interleave(Q, K, V, groups=hyper.kv_heads))
        if grouped_qkv
        else Row("transformer.h.{i}.attn.qkv.*", Stack(Q, K, V)),
        Row("transformer.h.{i}.attn.norm_q.weight", Q_NORM),
        Row("transformer.h.{i}.attn.norm_k.weight", K_NORM),
        Row("transformer.h.{i}.attn.proj.*", OUT),
        Row("transformer.h.{i}.norm_2.weight", MLP_NORM),
        Row("transformer.h.{i}.mlp.fc_1.*", GATE),
        Row("transformer.h.{i}.mlp.fc_2.*", UP),
        Row("transformer.h.{i}.mlp.proj.*", DOWN),
        Row("transformer.ln_f.weight", FINAL_NORM),
        Row("lm_head.weight", hyper.head),
    )


def claim(listing: Listing, named: str | None) -> Claim | None:
    name = FILE if named in (None, CONFIG) else str(named)
    if CONFIG in listing.names and name in listing.names and name.endswith((".pth", ".pt", ".ckpt")):
        return Claim([name], [CONFIG])
    return None


def _read_config(path: Path) -> _Config:
    fields = {key: default for key, (_, default) in LLAMA_SWITCHES.items()} | read_mapping(path)
    expected = NEUTRAL | {key: ours for key, (ours, _) in LLAMA_SWITCHES.items()}
    for key, value in fields.items():
        known = key in _Config.__struct_fields__ or key in INERT
        if (value != expected[key]) if key in expected else (value and not known):
            raise InputError(f"{path}: {key} is {value}, so this is not an architecture of the llama family")
    config = as_type(fields, _Config, path)
    if "Gemma" in config.name:
        raise InputError(f"{path}: `Gemma` in the name makes LitGPT change every norm; this is not a llama model")
    return config


def _rope_scaling(path: Path, config: _Config) -> dict[str, Any]:
    rope = config.rope_adjustments or _Adjustments(1.0)
    low, high, original = rope.low_freq_factor, rope.high_freq_factor, rope.original_max_seq_len
    if low and high and original and low < high and config.rope_condense_ratio == 1:
        return llama3_scaling(rope.factor, low, high, original)
    if low or high:
        raise InputError(f"{path}: rope_adjustments is neither linear nor a whole llama3 scaling")
    factor = rope.factor * config.rope_condense_ratio
    return {"rope_type": "linear", "factor": factor} if factor != 1 else {}


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path, config_path = only_file(checkpoint), Path(checkpoint.configs[CONFIG])
    refuse_derived_weights(stored := read_state_dict(path))
    config = _read_config(config_path)
    flags = config.sliding_window_indices or [1] * min(config.n_layer, len(stored))
    hyper = Llama(
        vocab=config.padded_vocab_size or round_up(config.vocab_size, config.padding_multiple),
        width=config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_query_groups or config.n_head,
        head_dim=config.head_size or config.n_embd // config.n_head,
        mlp=config.intermediate_size,
        context=config.block_size,
        eps=config.norm_eps,
        tied=False,
        rope_theta=config.rope_base,
        rope_scaling=_rope_scaling(config_path, config),
        qkv_bias=config.bias or config.attn_bias,
        out_bias=config.bias,
        mlp_bias=config.bias,
        qk_norm=config.norm_qk,
        window=config.sliding_window_size,
        window_layers=tuple(i for i, flag in enumerate(flags) if flag and config.sliding_window_size),
    )
    check_hyper(config_path, hyper)
    table = layout(hyper, grouped_qkv=any(".attn.attn." in name for name in stored))
    return Model("litgpt", hyper, stored, canonical_tensors(path, table, stored), may_be_tied=True)


def obstacles(hyper: Llama) -> Iterator[str]:
    yield from lacks.fixed_activation(hyper)
    yield from lacks.rope_types(hyper, "linear", "llama3")


def _write_config(hyper: Llama) -> bytes:
    import yaml

    rope = hyper.rope_scaling
    config = _Config(
        name="converted",  # LitGPT changes its behaviour for names that it knows
        block_size=hyper.context,
        n_layer=hyper.layers,
        n_embd=hyper.width,
        n_head=hyper.heads,
        head_size=hyper.head_dim,
        n_query_groups=hyper.kv_heads,
        intermediate_size=hyper.mlp,
        vocab_size=hyper.vocab,
        padded_vocab_size=hyper.vocab,
        norm_eps=hyper.eps,
        norm_qk=hyper.qk_norm,
        bias=hyper.mlp_bias,
        attn_bias=hyper.qkv_bias,
        rope_base=int(hyper.rope_theta) if hyper.rope_theta % 1 == 0 else hyper.rope_theta,
    )
    if hyper.is_windowed:
        config.sliding_window_size = hyper.window
        config.sliding_window_indices = [int(i in hyper.window_layers) for i in range(hyper.layers)]
    if rope:
        bands = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        config.rope_adjustments = _Adjustments(rope["factor"], *map(rope.get, bands))
    fields = msgspec.to_builtins(config) | {key: ours for key, (ours, _) in LLAMA_SWITCHES.items()}
    return yaml.safe_dump(fields, encoding="utf-8")


def _with_every_bias(hyper: Llama, tensors: dict[str, View]) -> tuple[Llama, dict[str, View]]:
    """LitGPT has biases on Q, K and V alone or on every layer. Zeros stand for those that the source lacks."""
    full = replace(hyper, qkv_bias=True, out_bias=True, mlp_bias=True)
    zeros = {name.format(i=i): View(shape) for name, shape in full.shapes().items() for i in range(hyper.layers)}
    return full, zeros | tensors


def write(index: Index, target: Target) -> Plan:
    hyper, canonical = index.model.hyper, index.model.tensors
    assert isinstance(hyper, Llama)
    if hyper.out_bias or hyper.mlp_bias:
        hyper, canonical = _with_every_bias(hyper, canonical)
    tensors = with_dtypes(index.model, layout(hyper).pack(canonical), target, FORMAT.dtypes)
    return Plan(target, [WeightFile(FILE, "torch-zip", tensors)], {CONFIG: _write_config(hyper)})


def usage(location: str, model: dict[str, Any]) -> str:
    return f"llm = litgpt.LLM.load({location!r})"


FORMAT = Format("litgpt", ("llama",), claim, read, obstacles, write, export, usage)
