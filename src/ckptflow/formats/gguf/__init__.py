"""GGUF, as llama.cpp reads it: the `llama`, `qwen2`, `qwen3` and `gpt2` architectures."""

from collections.abc import Iterator
from typing import Any

from ckptflow.checkpoint import Checkpoint, Listing
from ckptflow.containers import gguf
from ckptflow.containers.sniff import container_of
from ckptflow.dtypes import DTYPES, FLOATS, QUANTISED
from ckptflow.errors import InputError
from ckptflow.families import Gpt2, Llama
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
    POSITIONS,
    Q_NORM,
    UP,
    K,
    Q,
    V,
)
from ckptflow.formats import obstacles as lacks
from ckptflow.formats.base import Claim, Format, canonical_tensors, check_hyper, only_file, refuse_derived_weights
from ckptflow.formats.gguf import keys, rope
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Part, RopePairs, Stack
from ckptflow.plan.precision import common_dtype
from ckptflow.plan.records import Index, Model, Plan, Planned, WeightFile
from ckptflow.plan.view import View
from ckptflow.settings import Overrides, Target
from ckptflow.tokenizer import Export, export_gguf

FILE = "model.gguf"


def layout(hyper: Gpt2 | Llama, architecture: str) -> Layout:
    def rotated(part: str) -> Part:
        return RopePairs(part, hyper.head_dim) if isinstance(hyper, Llama) and architecture == "llama" else part

    fused = [Row("blk.{i}.attn_qkv.*", Stack(Q, K, V))]
    apart = [Row("blk.{i}.attn_q.*", rotated(Q)), Row("blk.{i}.attn_k.*", rotated(K)), Row("blk.{i}.attn_v.*", V)]
    return Layout(
        hyper,
        Row("token_embd.weight", EMBEDDING),
        Row("position_embd.weight", POSITIONS),
        Row("blk.{i}.attn_norm.*", ATTENTION_NORM),
        *(fused if architecture == "gpt2" else apart),
        Row("blk.{i}.attn_q_norm.weight", Q_NORM),
        Row("blk.{i}.attn_k_norm.weight", K_NORM),
        Row("blk.{i}.attn_output.*", OUT),
        Row("blk.{i}.ffn_norm.*", MLP_NORM),
        Row("blk.{i}.ffn_gate.*", GATE),
        Row("blk.{i}.ffn_up.*", UP),
        Row("blk.{i}.ffn_down.*", DOWN),
        Row("output_norm.*", FINAL_NORM),
        Row("output.weight", HEAD),
        buffers=rope.DIVISORS,
    )


def claim(listing: Listing, named: str | None) -> Claim | None:
    if named and container_of(listing.fetch(named)) == "gguf":
        return Claim([named], owns_folder=False)
    return None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = only_file(checkpoint)
    metadata, stored = gguf.read_metadata(path), gguf.read_tensors(path)
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path}: this is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")
    refuse_derived_weights(stored)
    architecture, hyper = keys.read_hyper(path, metadata, stored)
    check_hyper(path, hyper)
    tensors = canonical_tensors(path, layout(hyper, architecture), stored)
    return Model("gguf", hyper, stored, tensors, may_be_tied=not hyper.tied)


def obstacles(hyper: Gpt2 | Llama) -> Iterator[str]:
    yield from lacks.fixed_activation(hyper)
    if isinstance(hyper, Gpt2):
        yield from lacks.standard_gpt2_attention(hyper)
        return
    yield from lacks.no_window(hyper)
    yield from rope.obstacles(hyper, keys.architecture_of(hyper))
    if hyper.architecture == "qwen2":
        yield from lacks.plain_head_dim(hyper)
    if hyper.qk_norm and hyper.has_bias:
        yield "attention_bias is set, and llama.cpp's qwen3 has no biases"


def _stored_dtype(name: str, view: View, wanted: str) -> str:
    if len(view.shape) == 1 or name == "position_embd.weight":
        return "float32"  # llama.cpp adds and multiplies by these in float32 only
    return "float16" if view.shape[-1] % DTYPES[wanted].block else wanted


def write(index: Index, target: Target) -> Plan:
    model, hyper = index.model, index.model.hyper
    assert isinstance(hyper, Gpt2 | Llama)
    views = layout(hyper, keys.architecture_of(hyper)).pack(model.tensors) | rope.tensors(hyper)
    tensors = [
        Planned(name, _stored_dtype(name, view, common_dtype(model, [view], target, FLOATS)), view)
        for name, view in views.items()
    ]
    main_dtype = target.dtype if target.dtype in QUANTISED else tensors[0].dtype
    notes = []
    if target.dtype in QUANTISED and (odd := sum(tensor.dtype == "float16" for tensor in tensors)):
        notes.append(f"{odd} tensors are float16, because their rows do not divide into blocks of 32")
    return Plan(target, [WeightFile(FILE, "gguf", tensors, keys.write_hyper(hyper, main_dtype))], notes=notes)


def export(index: Index) -> Export:
    assert isinstance(index.model.hyper, Gpt2 | Llama)
    return export_gguf(index.tokenizer, index.model.hyper.vocab, index.overrides.pre_tokenizer)


def usage(location: str, model: dict[str, Any]) -> str:
    from shlex import quote

    return f"llama-cli -m {quote(f'{location}/{FILE}')}"


FORMAT = Format("gguf", ("llama", "gpt2"), claim, read, obstacles, write, export, usage, dtypes=(*FLOATS, *QUANTISED))
