"""What `load` finds and what `remap` decides: `index.json` and `plan.json`."""

from typing import Any

import msgspec

from ckptflow.checkpoint import Copy, Source
from ckptflow.containers.stored import Stored
from ckptflow.containers.writer import Entry
from ckptflow.families import AnyHyper
from ckptflow.plan.view import View
from ckptflow.settings import Overrides, Target
from ckptflow.tokenizer import TokenIds, Tokenizer


class Model(msgspec.Struct, frozen=True):
    """A source in its family's canonical terms."""

    format: str
    hyper: AnyHyper
    stored: dict[str, Stored]
    tensors: dict[str, View]
    ids: TokenIds = TokenIds()
    hf_config: str = "{}"  # settings to carry into a config.json, as JSON text
    qkv_parts: int | None = None
    may_be_tied: bool = False  # the head is stored, and the files allow it to be a copy of the embedding
    said_to_be_tied: bool = False  # and the config says that it is
    copies: dict[str, str] = {}  # stored tensors left unused because they should repeat another
    notes: list[str] = []  # on what the files do not record


class Index(msgspec.Struct, frozen=True):
    source: Source
    overrides: Overrides
    model: Model
    tokenizer: Tokenizer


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
