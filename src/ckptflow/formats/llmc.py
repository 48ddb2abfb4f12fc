"""llm.c's GPT-2 file. Tensors are grouped by kind, not by layer, and have no names; these are its C fields."""

from pathlib import Path
from shlex import quote

from ckptflow.architectures.gpt2 import GPT2
from ckptflow.bindings import Binding, Key
from ckptflow.containers import flat
from ckptflow.containers.sniff import LLMC_MAGIC, container_of
from ckptflow.containers.stored import check_limit
from ckptflow.errors import InputError
from ckptflow.formats.base import Claim, Format, canonical_tensors, family_of, only_file, spec_of
from ckptflow.formats.hf.tokenizer import export
from ckptflow.formats.stating import obstacles_to, other_family, read_whole_spec
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import PadRows, Stack, round_up
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.precision import common_dtype
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.spec import Spec
from ckptflow.spec.model import MAX_LAYERS
from ckptflow.spec.names import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, MLP_NORM, OUT, POSITIONS, UP, K, Q, V

FILE = "model.bin"
VERSIONS = {"float32": 3, "bfloat16": 5}
GPT2_VOCAB = 50257
GPT2_TOKENIZER = "hf://openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
NO_DROPOUT = '{"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}'  # as llm.c trains

FIXED = GPT2.start | {"norms.eps": 1e-5, "tied": True}
HEADER = Binding(
    "llmc",
    Key("max_seq_len", "context"),
    Key("vocab_size", "vocab"),
    Key("num_layers", "layers"),
    Key("num_heads", "attention.heads"),
    Key("channels", "width"),
)


def layout(spec: Spec, padded_vocab: int) -> Layout:
    rows = [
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
    ]
    return Layout(spec, rows, layers_outermost=False)


def claim(listing: Listing, named: str | None) -> Claim | None:
    if named and container_of(listing.fetch(named)) == "flat":
        # llm.c keeps many models in one folder; only a folder that was made for this one holds its tokenizer.
        return Claim([named], owns_folder=named == FILE)
    return None


def implied_tokenizer(path: Path) -> str | None:
    return GPT2_TOKENIZER if flat.read_header(path)[3] == GPT2_VOCAB else None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = only_file(checkpoint)
    version, *sizes, padded_vocab = flat.read_header(path)[1:8]
    header = dict(zip(HEADER.keys, sizes, strict=True))
    dtype = next((dtype for dtype, number in VERSIONS.items() if number == version), None)
    if not dtype:
        raise InputError(f"{path}: llm.c version {version} is unknown; only 3 (float32) and 5 (bfloat16) can be read")
    if min(sizes) < 1 or padded_vocab < header["vocab_size"]:
        raise InputError(f"{path}: the llm.c header holds impossible sizes {[*sizes, padded_vocab]}; it is damaged")
    check_limit(path, "the layer count", header["num_layers"], MAX_LAYERS)
    spec = read_whole_spec(path, HEADER, header, FIXED)
    table = layout(spec, padded_vocab)
    stored = flat.place_tensors(path, dtype, table.shapes())
    tensors = canonical_tensors(path, table, stored)
    return Model("llmc", spec, dict(stored), tensors, hf_config=NO_DROPOUT, description=family_of(spec))


def obstacles(spec: Spec) -> list[str]:
    return other_family(spec, GPT2.family) or obstacles_to(spec, HEADER, FIXED)


def write(index: Index, target: Target) -> Plan:
    spec = spec_of(index)
    padded_vocab = round_up(spec.vocab, 128)
    views = layout(spec, padded_vocab).pack(index.model.tensors)
    dtype = common_dtype(index.model, views.values(), target, VERSIONS)
    header = [LLMC_MAGIC, VERSIONS[dtype], *HEADER.write(spec).values(), padded_vocab]
    tensors = [Planned(name, dtype, view) for name, view in views.items()]
    return Plan(target, [WeightFile(FILE, "flat", tensors, {"header": header})])


def usage(location: str, manifest: Manifest) -> str:
    return f"./train_gpt2cu -e {quote(f'{location}/{FILE}')}"


FORMAT = Format("llmc", (GPT2.name,), claim, read, obstacles, write, export, usage, dtypes=tuple(VERSIONS))
