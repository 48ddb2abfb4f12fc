"""What `remap` decides: `plan.json`."""

from typing import Any

import msgspec

from ckptflow.containers.writer import Entry
from ckptflow.encodings.entries import entries_of
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Copy
from ckptflow.records.settings import Target


class Planned(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str  # an element type, or one of `encodings.entries.SCALED`
    view: View
    verbatim: bool = False  # copied as it is, never cast or scanned: a mask buffer may hold infinity
    weighted: bool = False  # quantised with the importance that the target's imatrix gives its columns
    scale_dtype: str = "float32"  # for an encoding whose scales are entries of their own

    @property
    def entries(self) -> list[Entry]:
        return entries_of(self.name, self.dtype, self.view.shape, self.scale_dtype)

    @property
    def entry(self) -> Entry:
        """The one that holds the values."""
        return self.entries[0]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


class WeightFile(msgspec.Struct, frozen=True):
    name: str
    container: str
    tensors: list[Planned]
    metadata: dict[str, Any] = {}


class Plan(msgspec.Struct, frozen=True):
    target: Target
    weights: list[WeightFile]
    files: dict[str, bytes | Copy] = {}  # configs and tokenizer
    notes: list[str] = []  # what the format could not hold
    residual_scale: float = 1.0  # what folding eps into the weights multiplies the hidden state by
    rounds_eps: bool = False  # that factor is the nearest power of two, not the exact one

    @property
    def tensors(self) -> list[Planned]:
        return [tensor for file in self.weights for tensor in file.tensors]

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors)
