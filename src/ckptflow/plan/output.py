"""What `remap` decides: `plan.json`."""

from typing import Any

import msgspec

from ckptflow.containers.stored import Stored
from ckptflow.containers.writer import Entry
from ckptflow.encodings.entries import entries_of
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Checkpoint, Copy
from ckptflow.records.settings import Target


class Importance(msgspec.Struct, frozen=True):
    """Where an imatrix says how much each column of a tensor matters: a sum, divided by a count."""

    sums: Stored  # one row for each expert
    counts: Stored | int  # the older format has one for all


class Planned(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str  # an element type, or one of `encodings.entries.SCALED`
    view: View
    verbatim: bool = False  # copied as it is, never cast or scanned: a mask buffer may hold infinity
    importance: Importance | None = None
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


def in_shards(tensors: list[Planned], max_bytes: int) -> list[list[Planned]]:
    """In order. A tensor that is larger than the limit has a shard to itself."""
    shards: list[list[Planned]] = []
    room = 0
    for tensor in tensors:
        if tensor.size > room or not shards:
            shards.append([])
            room = max_bytes
        shards[-1].append(tensor)
        room -= tensor.size
    return shards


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
    pools: bool = False  # the weights' own file makes the model an embedder

    @property
    def tensors(self) -> list[Planned]:
        return [tensor for file in self.weights for tensor in file.tensors]

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    def with_current_paths(self, checkpoint: Checkpoint) -> "Plan":
        """A plan outlives a move of its source, which only the index follows."""
        paths = checkpoint.files
        files = {name: Copy(paths[name]) if isinstance(file, Copy) else file for name, file in self.files.items()}
        return msgspec.structs.replace(self, files=files)
