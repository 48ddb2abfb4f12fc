"""What `load` finds: `index.json`."""

import json
from math import prod
from typing import Any

import msgspec

from ckptflow.containers.stored import Stored
from ckptflow.families import AnyHyper, Opaque
from ckptflow.plan.view import View
from ckptflow.records.checkpoint import Source
from ckptflow.records.settings import Overrides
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

    @property
    def architecture(self) -> str | None:
        """transformers' `model_type` for it; None if no declaration describes the model."""
        if isinstance(self.hyper, Opaque):
            return None
        return str(
            json.loads(self.hf_config).get("model_type") or getattr(self.hyper, "architecture", self.hyper.family)
        )

    @property
    def vocab(self) -> int:
        """The embedding's rows; 0 if no declaration describes the model."""
        return getattr(self.hyper, "vocab", 0)

    @property
    def facts(self) -> Overrides:
        """What some formats do not record, as this model has it."""
        factor = getattr(self.hyper, "rope_scaling", {}).get("factor")
        return Overrides(
            getattr(self.hyper, "heads", None), getattr(self.hyper, "context", None), self.qkv_parts, factor
        )

    @property
    def summary(self) -> dict[str, Any]:
        """The family and hyper-parameters, as manifests and `inspect` give them."""
        return dict(msgspec.to_builtins(self.hyper))

    @property
    def values(self) -> int:
        return sum(prod(view.shape) for view in self.tensors.values())

    @property
    def largest_module_values(self) -> int:
        """What verification holds at once, in float32."""
        return sum(prod(view.shape) for name, view in self.tensors.items() if name.startswith("0."))


class Index(msgspec.Struct, frozen=True):
    source: Source
    overrides: Overrides
    model: Model
    tokenizer: Tokenizer
