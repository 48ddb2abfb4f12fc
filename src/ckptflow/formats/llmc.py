"""llm.c's GPT-2 file. Tensors are grouped by kind, not by layer, and have no names; these are its C fields."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptflow.containers import flat
from ckptflow.containers.sniff import LLMC_MAGIC, container_of
from ckptflow.containers.stored import MAX_TENSORS, check_limit
from ckptflow.errors import InputError
from ckptflow.families import Gpt2
from ckptflow.families.base import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, MLP_NORM, OUT, POSITIONS, UP, K, Q, V
from ckptflow.formats import obstacles as lacks
from ckptflow.formats.base import Claim, Format, canonical_tensors, check_hyper, only_file
from ckptflow.formats.hf.tokenizer import export
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import PadRows, Stack, round_up
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.precision import common_dtype
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.settings import Overrides, Target

FILE = "model.bin"
EPS = 1e-5
VERSIONS = {"float32": 3, "bfloat16": 5}
GPT2_VOCAB = 50257
GPT2_TOKENIZER = "hf://openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
NO_DROPOUT = '{"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}'  # as llm.c trains


def layout(hyper: Gpt2, padded_vocab: int) -> Layout:
    return Layout(
        hyper,
        Row("wte", PadRows(EMBEDDING, padded_vocab)),
        Row("wpe", POSITIONS),
        Row("ln1w.{i}", ATTENTION_NORM),
        Row("ln1b.{i}", ATTENTION_NORM, "bias"),
        Row("qkvw.{i}", Stack(Q, K, V)),
        Row("qkvb.{i}", Stack(Q, K, V), "bias"),
        Row("attprojw.{i}", OUT),
        Row("attprojb.{i}", OUT, "bias"),
        Row("ln2w.{i}", MLP_NORM),
        Row("ln2b.{i}", MLP_NORM, "bias"),
        Row("fcw.{i}", UP),
        Row("fcb.{i}", UP, "bias"),
        Row("fcprojw.{i}", DOWN),
        Row("fcprojb.{i}", DOWN, "bias"),
        Row("lnfw", FINAL_NORM),
        Row("lnfb", FINAL_NORM, "bias"),
        layers_outermost=False,
    )


def claim(listing: Listing, named: str | None) -> Claim | None:
    if named and container_of(listing.fetch(named)) == "flat":
        # llm.c keeps many models in one folder; only a folder that was made for this one holds its tokenizer.
        return Claim([named], owns_folder=named == FILE)
    return None


def implied_tokenizer(path: Path) -> str | None:
    return GPT2_TOKENIZER if flat.read_header(path)[3] == GPT2_VOCAB else None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = only_file(checkpoint)
    version, *sizes = flat.read_header(path)[1:8]
    context, vocab, layers, heads, width, padded_vocab = sizes
    dtype = next((dtype for dtype, number in VERSIONS.items() if number == version), None)
    if not dtype:
        raise InputError(f"{path}: llm.c version {version} is unknown; only 3 (float32) and 5 (bfloat16) can be read")
    if min(sizes) < 1 or padded_vocab < vocab:
        raise InputError(f"{path}: the llm.c header holds impossible sizes {sizes}; the file is damaged")
    check_limit(path, "the layer count", layers, MAX_TENSORS // 200)
    hyper = Gpt2(
        vocab=vocab,
        width=width,
        layers=layers,
        heads=heads,
        mlp=4 * width,
        context=context,
        eps=EPS,
        activation="gelu_new",
        tied=True,
    )
    check_hyper(path, hyper)
    table = layout(hyper, padded_vocab)
    stored = flat.place_tensors(path, dtype, table.shapes())
    return Model("llmc", hyper, stored, canonical_tensors(path, table, stored), hf_config=NO_DROPOUT)


def obstacles(hyper: Gpt2) -> Iterator[str]:
    yield from lacks.fixed("tie_word_embeddings", hyper.tied, True)
    yield from lacks.fixed("n_inner", hyper.mlp, 4 * hyper.width)
    yield from lacks.fixed("layer_norm_epsilon", hyper.eps, EPS)
    yield from lacks.fixed_activation(hyper)
    yield from lacks.standard_gpt2_attention(hyper)


def write(index: Index, target: Target) -> Plan:
    hyper = index.model.hyper
    assert isinstance(hyper, Gpt2)
    padded_vocab = round_up(hyper.vocab, 128)
    views = layout(hyper, padded_vocab).pack(index.model.tensors)
    dtype = common_dtype(index.model, views.values(), target, VERSIONS)
    sizes = [hyper.context, hyper.vocab, hyper.layers, hyper.heads, hyper.width, padded_vocab]
    tensors = [Planned(name, dtype, view) for name, view in views.items()]
    weights = WeightFile(FILE, "flat", tensors, {"header": [LLMC_MAGIC, VERSIONS[dtype], *sizes]})
    return Plan(target, [weights])


def usage(location: str, model: dict[str, Any]) -> str:
    from shlex import quote

    return f"./train_gpt2cu -e {quote(f'{location}/{FILE}')}"


FORMAT = Format("llmc", ("gpt2",), claim, read, obstacles, write, export, usage, dtypes=tuple(VERSIONS))
