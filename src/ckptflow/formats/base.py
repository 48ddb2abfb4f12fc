"""What a format module provides, and the steps that several share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckptflow.architectures import ARCHITECTURES
from ckptflow.bindings import Require
from ckptflow.containers.dtypes import FLOATS, REAL
from ckptflow.containers.state_dict import by_bare_name
from ckptflow.errors import InputError
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout
from ckptflow.plan.output import Plan
from ckptflow.plan.view import View, whole
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.spec import Settings, Spec
from ckptflow.tokenizer import Export
from ckptflow.values import Tensor

TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")


class Claim(NamedTuple):
    """The files of a folder that make up one checkpoint."""

    weights: Sequence[str]
    configs: Sequence[str] = ()
    tokenizer_above: bool = False
    owns_folder: bool = True  # tokenizer files beside the weights belong to them


class Format(NamedTuple):
    name: str
    architectures: tuple[str, ...]  # those that it is made for
    claim: Callable[[Listing, str | None], Claim | None]  # given the file that the user named, if any
    read: Callable[[Checkpoint, Overrides], Model]
    obstacles: Callable[[Spec], list[str]]  # why it cannot express a model
    write: Callable[[Index, Target], Plan]  # weights and config
    export: Callable[[Index], Export]  # the tokenizer
    usage: Callable[[str, Manifest], str]  # code that loads the result in that place
    dtypes: tuple[str, ...] = FLOATS
    sharded: bool = False
    holds_undeclared: bool = False


def _even_heads(settings: Settings) -> str | None:
    width, heads = settings["width"], settings["attention.heads"]
    return f"head_dim must be width / heads, and {heads} heads do not divide {width}" if width % heads else None


EVEN_HEADS = Require("even heads", _even_heads)  # for a program that takes the head size from the width


def only_file(checkpoint: Checkpoint) -> Path:
    (path,) = checkpoint.weights.values()
    return Path(path)


def wants_override(where: object, what: str, key: str) -> InputError:
    return InputError(
        f"{where}: the files do not record {what}; state it with `overrides: {{{key}: N}}` or `--set {key}=N`"
    )


def assumed(key: str, value: float, whose: str) -> str:
    return f"the source does not record {key}, so it is {whose} {value:g}; `overrides: {{{key}: N}}` states another"


def spec_of(index: Index) -> Spec:
    """For a format that holds only declared models, once `remap` has found no obstacle."""
    assert index.model.spec
    return index.model.spec


def family_of(spec: Spec) -> dict[str, Any]:
    """The start of a model's description."""
    return {"family": ARCHITECTURES[spec.architecture].family}


def whole_views(stored: Mapping[str, Tensor]) -> dict[str, View]:
    return {name: whole(name, tensor.shape) for name, tensor in stored.items()}


def canonical_tensors(
    where: object,
    layout: Layout,
    stored: Mapping[str, Tensor],
    views: Mapping[str, View] | None = None,
    names: Mapping[str, str] | None = None,
) -> dict[str, View]:
    """`views` and their bare `names` are by default those of the stored tensors."""
    views = whole_views(stored) if views is None else views
    tensors = layout.unpack(where, views, by_bare_name(where, views) if names is None else names)
    for name in {piece.tensor for view in tensors.values() for piece in view.pieces}:
        if stored[name].dtype not in REAL:
            raise InputError(
                f"{stored[name].path}: {name} is {stored[name].dtype}, so the model is already quantised; "
                "convert the unquantised model"
            )
    return tensors
