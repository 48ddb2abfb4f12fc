"""GGUF's files, and the type in which each tensor is stored."""

from pathlib import Path
from typing import Any

from ckptflow.containers import gguf
from ckptflow.containers.dtypes import DTYPES, FLOATS, GGUF_RECIPES
from ckptflow.containers.sniff import container_of
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.formats.base import Claim, only_file
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.precision import common_dtype
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.settings import Target

FILE = "model.gguf"
HELD_DTYPES = (*FLOATS, *GGUF_RECIPES)
FILE_TYPES = {"float32": 0, "float16": 1, "q4_0": 2, "q8_0": 7, "bfloat16": 32}
QUANTISATION_VERSION = 2


def claim(listing: Listing, named: str | None) -> Claim | None:
    if named and container_of(listing.fetch(named)) == "gguf":
        return Claim([named], owns_folder=False)
    return None


def read_files(checkpoint: Checkpoint) -> tuple[Path, dict[str, Any], dict[str, Stored]]:
    """The file that messages name, the keys and the tensors."""
    path = only_file(checkpoint)
    metadata = gguf.read_metadata(path)
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path}: this is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")
    return path, metadata, gguf.read_tensors(path)


def _stored_dtype(name: str, view: View, wanted: str) -> str:
    if len(view.shape) == 1 or name == "position_embd.weight":
        return "float32"  # llama.cpp adds and multiplies by these in float32 only
    return "float16" if view.shape[-1] % DTYPES[wanted].block else wanted


def plan_files(index: Index, target: Target, views: dict[str, View], metadata: dict[str, Any]) -> Plan:
    """`views` are by their GGUF names, and `metadata` has the architecture and its keys."""
    tensors = [
        Planned(name, _stored_dtype(name, view, common_dtype(index.model, [view], target, FLOATS)), view)
        for name, view in views.items()
    ]
    general, notes = {"general.file_type": FILE_TYPES[tensors[0].dtype]}, []
    if target.dtype in GGUF_RECIPES:
        general = {"general.file_type": FILE_TYPES[target.dtype], "general.quantization_version": QUANTISATION_VERSION}
        if odd := sum(tensor.dtype == "float16" for tensor in tensors):
            notes.append(f"{odd} tensors are float16, because their rows do not divide into blocks of 32")
    return Plan(target, [WeightFile(FILE, "gguf", tensors, metadata | general)], notes=notes)
