"""What `remap` decides: `plan.json`."""

from typing import Any

import msgspec

from ckptflow.containers.writer import Entry
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Copy
from ckptflow.records.settings import Target


class Planned(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    view: View

    @property
    def entry(self) -> Entry:
        return Entry(self.name, self.dtype, self.view.shape)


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
        return sum(tensor.entry.size for tensor in self.tensors)
