"""`load` and `remap` as a dry run for every format."""

from typing import Any

import msgspec

from ckptflow.errors import RefusalError
from ckptflow.formats import FORMATS
from ckptflow.plan.index import Index
from ckptflow.plan.precision import values_by_dtype
from ckptflow.records.checkpoint import Source
from ckptflow.records.settings import Overrides, Target
from ckptflow.stages.load import load
from ckptflow.stages.remap import obstacles, remap
from ckptflow.tokenizer import VOCABULARIES, Tokenizer


class Fit(msgspec.Struct, frozen=True):
    """Whether a format can hold the model."""

    bytes: int | None = None  # of the weights, in the `native` dtype
    reason: str | None = None  # why not


class Inspection(msgspec.Struct, frozen=True):
    format: str
    family: str
    hyperparameters: dict[str, Any]
    parameters: dict[str, int]  # by dtype
    tokenizer: dict[str, Any] | None
    targets: dict[str, Fit]


def _fit(index: Index, format: str) -> Fit:
    if reasons := obstacles(format, index.model):
        return Fit(reason="; ".join(reasons))
    try:
        return Fit(bytes=remap(index, Target(format)).weight_bytes)
    except RefusalError as error:
        return Fit(reason=str(error))


def _summary(tokenizer: Tokenizer) -> dict[str, Any] | None:
    if tokenizer.kind:
        return {"kind": tokenizer.kind, "size": tokenizer.size, **msgspec.to_builtins(tokenizer.ids)}
    unread = [name for name in tokenizer.copied if name in VOCABULARIES]
    return {"kind": unread[0]} if unread else None


def inspect_source(source: Source, overrides: Overrides) -> Inspection:
    index = load(source, overrides, headers_only=True)
    model = index.model
    settings = model.summary | msgspec.to_builtins(model.unrecorded)
    used = {model.stored[piece.tensor] for view in model.tensors.values() for piece in view.pieces}
    return Inspection(
        format=model.format,
        family=settings.pop("family"),
        hyperparameters={key: value for key, value in settings.items() if key != "loader"},
        parameters=dict(values_by_dtype(used).most_common()),
        tokenizer=_summary(index.tokenizer),
        targets={format: _fit(index, format) for format in sorted(FORMATS)},
    )
