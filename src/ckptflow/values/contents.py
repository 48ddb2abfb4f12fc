"""A checkpoint as its files describe it, before any architecture is read into it."""

from typing import Any, NamedTuple

from ckptflow.values.tensors import Tensor


class Contents(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: tuple[str, ...] = ()
    quantised: "Contents | None" = None  # the files' own config and tensors, if dequantising is all that was done
