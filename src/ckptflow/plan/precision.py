"""Which dtype each output tensor gets."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import frexp, prod

from ckptflow.containers.dtypes import QUANTISED, REAL
from ckptflow.containers.stored import Stored
from ckptflow.errors import RefusalError
from ckptflow.plan.index import Model
from ckptflow.plan.output import Planned
from ckptflow.plan.view import Piece, View, whole
from ckptflow.records.settings import Target
from ckptflow.values import Tensor, quantisation_of


def values_by_dtype(tensors: Iterable[Tensor]) -> Counter[str]:
    counts = Counter[str]()
    for tensor in tensors:
        counts[tensor.dtype] += prod(tensor.shape)
    return counts


def is_exact(piece: Piece) -> bool:
    """Arithmetic, other than a change of exponent, gives values that the source's dtype would have to round."""
    return abs(frexp(piece.scale)[0]) == 0.5 and not piece.is_mapped


def common_dtype(model: Model, views: Iterable[View], target: Target, holds: Collection[str]) -> str:
    """One dtype for all of `views`: the one asked for, or for `native` the narrowest that rounds nothing."""
    found = {model.stored[p.tensor].dtype if is_exact(p) else "float32" for view in views for p in view.pieces}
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


def copies_blocks(stored: Mapping[str, Tensor], tensor: Planned) -> bool:
    """Whether the source holds this very tensor in this quantised type, so that its blocks need no second rounding."""
    if tensor.dtype not in QUANTISED or len(tensor.view.pieces) != 1:
        return False
    source = stored[name := tensor.view.pieces[0].tensor]
    return isinstance(source, Stored) and source.dtype == tensor.dtype and tensor.view == whole(name, source.shape)


def notes_on_rounding_twice(model: Model, quantised: Iterable[Planned]) -> list[str]:
    rounded = (t for t in quantised if t.dtype != "mxfp4" and not copies_blocks(model.stored, t))
    schemes = {quantisation_of(model.stored[piece.tensor]) for tensor in rounded for piece in tensor.view.pieces}
    if not (names := ", ".join(sorted(filter(None, schemes)))):
        return []
    return [
        f"the source is already quantised ({names}), so this conversion rounds twice; "
        "converting the unquantised model would lose less"
    ]
