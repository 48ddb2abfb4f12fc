"""GGUF's files, whole or split, and the type in which each tensor is stored."""

from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptflow.containers import gguf
from ckptflow.containers.dtypes import DTYPES, FLOATS, GGUF_RECIPES, QUANTISED
from ckptflow.containers.sniff import container_of
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError, some
from ckptflow.formats.base import Claim
from ckptflow.formats.gguf.imatrix import read_importance
from ckptflow.formats.gguf.mixes import Mix, needs_float32
from ckptflow.plan.index import Index, Model
from ckptflow.plan.output import Plan, Planned, WeightFile, in_shards
from ckptflow.plan.precision import common_dtype, is_exact, notes_on_rounding_twice
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.settings import Target
from ckptflow.values import Tensor, quantisation_of
from ckptflow.values.tensors import Transposed

FILE = "model.gguf"
HELD_DTYPES = (*FLOATS, *GGUF_RECIPES)
FILE_TYPES = {
    "float32": 0,
    "float16": 1,
    "q4_0": 2,
    "q8_0": 7,
    "q3_k_m": 12,
    "q4_k_s": 14,
    "q4_k_m": 15,
    "q5_k_s": 16,
    "q5_k_m": 17,
    "q6_k": 18,
    "iq4_xs": 30,
    "bfloat16": 32,
    "mxfp4": 38,
}
QUANTISATION_VERSION = 2
HUB_FILE_BYTES = 50 * 10**9  # the Hub takes no larger file
_SAME_SPLIT = "take every part from the same split, under its own name"


def claim(listing: Listing, named: str | None) -> Claim | None:
    if not named or container_of(path := listing.fetch(named)) != "gguf":
        return None
    is_split = gguf.read_metadata(path).get("split.count", 1) not in (0, 1)
    parts = gguf.split_names(named) if is_split else [named]
    if missing := [name for name in parts if name not in listing.names and name != named]:
        raise InputError(f"{listing.label}: a part of the split file {named} is missing: {some(missing)}; download it")
    return Claim(parts, owns_folder=False)


def read_files(checkpoint: Checkpoint) -> tuple[Path, dict[str, Any], dict[str, Stored]]:
    """The file that messages name, the keys and the tensors."""
    paths = [Path(path) for _, path in sorted(checkpoint.weights.items())]
    tensors: dict[str, Stored] = {}
    for number, path in reversed(list(enumerate(paths))):  # the first has the keys, so it should stay in the cache
        metadata, found = gguf.read_metadata(path), gguf.read_tensors(path)
        count, stated = metadata.get("split.count") or 1, metadata.get("split.no", 0)
        if count != len(paths) or (count > 1 and stated != number):
            raise InputError(
                f"{path}: its name does not fit its split.no of {stated} and split.count of {count}; "
                "llama.cpp finds the parts of a split file by names like NAME-00001-of-00003.gguf"
            )
        if repeated := sorted(found.keys() & tensors.keys()):
            raise InputError(f"{path}: another part holds {some(repeated)} too; {_SAME_SPLIT}")
        tensors = found | tensors
    if len(paths) > 1 and (expected := metadata.get("split.tensors.count")) != len(tensors):
        raise InputError(f"{paths[0]}: its parts hold {len(tensors)} tensors, not {expected}; {_SAME_SPLIT}")
    return paths[0], {key: value for key, value in metadata.items() if not key.startswith("split.")}, tensors


def _is_mxfp4(model: Model, view: View) -> bool:
    """Whether each of its rows is a whole row of the source's MXFP4 blocks, which GGUF then holds exactly."""
    for piece in view.pieces:
        source: Tensor = model.stored[piece.tensor]
        is_transposed = piece.transposed
        while isinstance(source, Transposed):
            source, is_transposed = source.inner, not is_transposed
        is_whole_rows = piece.columns.is_span and piece.columns.length == source.shape[-1] == view.shape[-1]
        if quantisation_of(source) != "mxfp4" or is_transposed or not is_whole_rows or not is_exact(piece):
            return False
    return bool(view.pieces)


def _planned(model: Model, target: Target, views: dict[str, View], metadata: dict[str, Any]) -> list[Planned]:
    shapes = {name: view.shape for name, view in views.items()}
    is_quantised = target.dtype in GGUF_RECIPES
    mixed = Mix(target.dtype, metadata, has_imatrix=bool(target.imatrix)).types(shapes) if is_quantised else {}
    in_floats = replace(target, dtype="native") if is_quantised else target

    def dtype_of(name: str, view: View) -> str:
        if needs_float32(name, view.shape):
            return "float32"
        if target.dtype not in FLOATS and _is_mxfp4(model, view):
            return "mxfp4"
        return mixed.get(name) or common_dtype(model, [view], in_floats, FLOATS)

    importance = {}
    if target.imatrix:
        prefix = metadata["general.architecture"]
        layers = metadata[f"{prefix}.block_count"] - metadata.get(f"{prefix}.nextn_predict_layers", 0)
        importance = read_importance(Path(target.imatrix), shapes, layers)
    return [Planned(name, dtype_of(name, view), view, importance=importance.get(name)) for name, view in views.items()]


def _general_keys(target: Target, tensors: list[Planned]) -> dict[str, Any]:
    values = Counter[str]()
    for tensor in tensors:
        values[tensor.dtype] += 0 if needs_float32(tensor.name, tensor.view.shape) else prod(tensor.view.shape)
    keys = {"general.file_type": FILE_TYPES[values.most_common(1)[0][0] if target.dtype == "native" else target.dtype]}
    if target.dtype in GGUF_RECIPES or "mxfp4" in values:
        keys["general.quantization_version"] = QUANTISATION_VERSION
    if target.imatrix:
        keys["quantize.imatrix.entries_count"] = sum(tensor.importance is not None for tensor in tensors)
    return keys


def _notes(model: Model, target: Target, tensors: list[Planned]) -> list[str]:
    notes, quantised = [], [tensor for tensor in tensors if tensor.dtype in QUANTISED]
    if kept := sum(tensor.dtype == "mxfp4" for tensor in tensors):
        notes.append(f"{kept} tensors stay in MXFP4, as the source has them, which rounds nothing")
    if target.dtype not in GGUF_RECIPES:
        return notes
    small = DTYPES["q8_0"].block
    if odd := sum(tensor.dtype == "float16" and tensor.view.shape[-1] % small > 0 for tensor in tensors):
        notes.append(f"{odd} tensors are float16, because their rows do not divide into blocks of 32")
    narrow = sum(tensor.dtype != "mxfp4" and tensor.view.shape[-1] % DTYPES["q6_k"].block > 0 for tensor in quantised)
    if narrow and target.dtype not in ("q8_0", "q4_0"):
        notes.append(
            f"{narrow} tensors have rows that do not divide into blocks of 256, so they take the larger types "
            "that llama-quantize falls back to"
        )
    unlisted = [t.name for t in quantised if t.name.startswith("blk.") and not t.importance and t.dtype != "mxfp4"]
    if target.imatrix and unlisted:
        notes.append(f"the imatrix does not list {some(unlisted)}, so they were quantised without it")
    return notes + notes_on_rounding_twice(model, quantised)


def _files(target: Target, tensors: list[Planned], metadata: dict[str, Any]) -> list[WeightFile]:
    """The first part of a split file has the keys."""
    most = target.max_shard_size if target.split else HUB_FILE_BYTES - gguf.MAX_HEADER_BYTES
    shards = in_shards(tensors, most)
    if len(shards) == 1:
        return [WeightFile(FILE, "gguf", tensors, metadata)]
    counts = {"split.count": len(shards), "split.tensors.count": len(tensors)}
    return [
        WeightFile(name, "gguf", shards[number], ({} if number else metadata) | counts | {"split.no": number})
        for number, name in enumerate(gguf.part_names(FILE.removesuffix(".gguf"), len(shards)))
    ]


def plan_files(index: Index, target: Target, views: dict[str, View], metadata: dict[str, Any]) -> Plan:
    """`views` are by their GGUF names, and `metadata` has the architecture and its keys."""
    tensors = _planned(index.model, target, views, metadata)
    files = _files(target, tensors, metadata | _general_keys(target, tensors))
    return Plan(target, files, notes=_notes(index.model, target, tensors))
