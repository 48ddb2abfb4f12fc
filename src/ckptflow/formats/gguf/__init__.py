"""GGUF, as llama.cpp reads it: the `llama`, `qwen2`, `qwen3` and `gpt2` architectures."""

from collections.abc import Iterator
from typing import Any

from ckptflow.containers.dtypes import DTYPES as DTYPES
from ckptflow.containers.dtypes import FLOATS as FLOATS
from ckptflow.containers.dtypes import QUANTISED as QUANTISED
from ckptflow.containers.sniff import container_of as container_of
from ckptflow.errors import InputError as InputError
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
from ckptflow.formats.base import Claim as Claim
from ckptflow.formats.base import (
    Format,
    canonical_tensors,
    check_hyper,
    refuse_derived_weights,
)
from ckptflow.formats.base import only_file as only_file
from ckptflow.formats.gguf import keys, rope
from ckptflow.formats.gguf.files import FILE, HELD_DTYPES, claim, plan_files, read_files
from ckptflow.formats.gguf.tokenizer import export
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Part, RopePairs, Stack
from ckptflow.plan.output import Plan
from ckptflow.plan.output import Planned as Planned
from ckptflow.plan.output import WeightFile as WeightFile
from ckptflow.plan.precision import common_dtype as common_dtype
from ckptflow.plan.view import View as View
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.checkpoint import Listing as Listing
from ckptflow.records.settings import Overrides, Target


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


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path, metadata, stored = read_files(checkpoint)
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


def write(index: Index, target: Target) -> Plan:
    model, hyper = index.model, index.model.hyper
    assert isinstance(hyper, Gpt2 | Llama)
    views = layout(hyper, keys.architecture_of(hyper)).pack(model.tensors) | rope.tensors(hyper)
    return plan_files(index, target, views, keys.write_hyper(hyper))


def usage(location: str, model: dict[str, Any]) -> str:
    from shlex import quote

    return f"llama-cli -m {quote(f'{location}/{FILE}')}"


FORMAT = Format("gguf", ("llama", "gpt2"), claim, read, obstacles, write, export, usage, dtypes=HELD_DTYPES)
