"""What `load` finds: `index.json`."""

from math import prod
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Source
from ckptflow.records.settings import Overrides
from ckptflow.spec import Spec
from ckptflow.spec.summary import summarise
from ckptflow.tokenizer import TokenIds, Tokenizer
from ckptflow.values import Tensor

OTHER_FAMILY = "other"


class Undeclared(msgspec.Struct, frozen=True):
    """Why no declaration describes a model. It can then only be copied, from `hf` to `hf`."""

    reason: str
    is_mismatch: bool = False  # its architecture is known, and the reason is a whole message about its tensors


class Packed(msgspec.Struct, frozen=True):
    """A quantised source as its files hold it."""

    config: str  # JSON text
    tensors: dict[str, str]  # name -> key in `Model.stored`


class Model(msgspec.Struct, frozen=True):
    """A source in canonical terms."""

    format: str
    spec: Spec | None
    stored: dict[str, Tensor]
    tensors: dict[str, View]  # canonical, or without a spec as they are stored
    ids: TokenIds = TokenIds()
    hf_config: str = "{}"  # settings to carry into a config.json, as JSON text
    description: dict[str, Any] = {}  # what a summary gives beside the spec: the family, and how to load the model
    undeclared: Undeclared | None = None
    is_whole: bool = True  # whether the spec accounts for every tensor, and for the class that the config names
    left: list[str] = []  # notes on the tensors that are outside the spec
    packed: Packed | None = None
    unrecorded: Overrides = Overrides()  # facts about the files that are no part of the spec
    may_be_tied: bool = False  # the head is stored, and the files allow it to be a copy of the embedding
    said_to_be_tied: bool = False  # and the config says that it is
    copies: dict[str, str] = {}  # stored tensors left unused because they should repeat another
    notes: list[str] = []  # on what the files do not record

    @property
    def architecture(self) -> str | None:
        """transformers' `model_type` for it; None if no declaration describes the model."""
        return self.spec.architecture if self.spec else None

    @property
    def vocab(self) -> int:
        """The embedding's rows; 0 if no declaration describes the model."""
        return self.spec.vocab if self.spec else 0

    @property
    def facts(self) -> Overrides:
        """What some formats do not record, as this model has it."""
        if not (spec := self.spec):
            return self.unrecorded
        factor = spec.rope.scaling.factor if spec.rope.scaling else None
        return replace(self.unrecorded, heads=spec.attention.heads, context=spec.context, rope_factor=factor)

    @property
    def summary(self) -> dict[str, Any]:
        """The family and hyper-parameters, as manifests and `inspect` give them."""
        return self.description | (summarise(self.spec) if self.spec else {})

    @property
    def values(self) -> int:
        return sum(prod(view.shape) for view in self.tensors.values())

    @property
    def largest_module_values(self) -> int:
        """No less than verification holds at once, in float32: a layer with one of its experts."""
        if not self.spec:
            return 4 * max(prod(view.shape[-2:]) for view in self.tensors.values())
        return max(sum(map(prod, self.spec.layer_shapes(layer).values())) for layer in range(self.spec.layers))


class Index(msgspec.Struct, frozen=True):
    source: Source
    overrides: Overrides
    model: Model
    tokenizer: Tokenizer
