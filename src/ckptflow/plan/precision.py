"""Which dtype each output tensor gets."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import prod

from ckptflow.containers.dtypes import REAL
from ckptflow.containers.stored import Stored
from ckptflow.errors import RefusalError
from ckptflow.plan.index import Model
from ckptflow.plan.output import Planned
from ckptflow.plan.view import View
from ckptflow.records.settings import Target


def values_by_dtype(tensors: Iterable[Stored]) -> Counter[str]:
    counts = Counter[str]()
    for tensor in tensors:
        counts[tensor.dtype] += prod(tensor.shape)
    return counts


def common_dtype(model: Model, views: Iterable[View], target: Target, holds: Collection[str]) -> str:
    """One dtype for all of `views`: the one asked for, or for `native` the narrowest that rounds nothing."""
    found = {model.stored[piece.tensor].dtype for view in views for piece in view.pieces}
    found = found or {values_by_dtype(model.stored.values()).most_common(1)[0][0]}  # all zeros: blend in
    if not found <= set(REAL):
        return found.pop()  # integers and booleans are never cast
    if target.dtype != "native":
        return target.dtype
    if "float64" in found:
        if "float64" in holds:
            return "float64"
        raise RefusalError(f"{target.format} cannot hold float64 and `native` never rounds; ask for float32")
    return found.pop() if len(found) == 1 and found <= set(holds) else "float32"


def with_dtypes(model: Model, views: Mapping[str, View], target: Target, holds: Collection[str]) -> list[Planned]:
    return [Planned(name, common_dtype(model, [view], target, holds), view) for name, view in views.items()]
