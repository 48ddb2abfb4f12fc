"""What a format module provides, and the steps that several share."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckptflow.containers.dtypes import FLOATS, REAL
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.families import Hyper
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout
from ckptflow.plan.output import Plan
from ckptflow.plan.view import View, whole
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.settings import Overrides, Target
from ckptflow.tokenizer import Export

TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")
_ADAPTER = re.compile(r"lora_|\.adapter_|gating_factor|\.base_layer\.")
_QUANTISED = re.compile(r"\.(qweight|qzeros|g_idx|quant_weight|weight_scale\w*|weight_packed|SCB|absmax|quant_state)\b")


class Claim(NamedTuple):
    """The files of a folder that make up one checkpoint."""

    weights: Sequence[str]
    configs: Sequence[str] = ()
    tokenizer_above: bool = False
    owns_folder: bool = True  # tokenizer files beside the weights belong to them


class Format(NamedTuple):
    name: str
    families: tuple[str, ...]
    claim: Callable[[Listing, str | None], Claim | None]  # given the file that the user named, if any
    read: Callable[[Checkpoint, Overrides], Model]
    obstacles: Callable[[Any], Iterator[str]]  # the hyper-parameters that it cannot express
    write: Callable[[Index, Target], Plan]  # weights and config
    export: Callable[[Index], Export]  # the tokenizer
    usage: Callable[[str, dict[str, Any]], str]  # code that loads a result, given its place and hyper-parameters
    dtypes: tuple[str, ...] = FLOATS
    sharded: bool = False


def only_file(checkpoint: Checkpoint) -> Path:
    (path,) = checkpoint.weights.values()
    return Path(path)


def wants_override(where: object, what: str, key: str) -> InputError:
    return InputError(
        f"{where}: the files do not record {what}; state it with `overrides: {{{key}: N}}` or `--set {key}=N`"
    )


def assumed(key: str, value: float, whose: str) -> str:
    return f"the source does not record {key}, so it is {whose} {value:g}; `overrides: {{{key}: N}}` states another"


def refuse_derived_weights(stored: Mapping[str, Stored]) -> None:
    for name, tensor in stored.items():
        if _ADAPTER.search(name):
            raise InputError(f"{tensor.path}: {name} belongs to a LoRA or other adapter; merge it into the model first")
        if _QUANTISED.search(name) or tensor.dtype.startswith("float8"):
            raise InputError(
                f"{tensor.path}: already quantised ({name} is {tensor.dtype}); convert the unquantised model"
            )


def check_hyper(where: object, hyper: Hyper) -> None:
    if problem := next(hyper.contradictions(), None):
        raise InputError(f"{where}: {problem}")


def whole_views(stored: Mapping[str, Stored]) -> dict[str, View]:
    return {name: whole(name, tensor.shape) for name, tensor in stored.items()}


def canonical_tensors(
    where: object, layout: Layout, stored: Mapping[str, Stored], views: Mapping[str, View] | None = None
) -> dict[str, View]:
    tensors = layout.unpack(where, whole_views(stored) if views is None else views)
    for name in {piece.tensor for view in tensors.values() for piece in view.pieces}:
        if stored[name].dtype not in REAL:
            raise InputError(
                f"{stored[name].path}: {name} is {stored[name].dtype}, so the model is already quantised; "
                "convert the unquantised model"
            )
    return tensors
