"""What a declaration consists of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptflow.bindings import Binding


class Architecture(NamedTuple):
    name: str  # transformers' `model_type`
    family: str  # models of one family can be stated in each other's terms, where their settings allow
    settings: Mapping[str, Any]  # what its code fixes, by path; a value may be a function of the others
    hf: Binding  # named after the class that generates text
    gguf: Binding | None  # named as llama.cpp names the architecture
    # The multimodal model types that have it as their text tower, each with the keys that its class overrules.
    wrappers: Mapping[str, Mapping[str, Any]] = {}
    ships_code: bool = False  # its published checkpoints have an `auto_map` to code that transformers' class equals
    lineage: tuple[str, ...] = ()

    @property
    def start(self) -> dict[str, Any]:
        """The settings that hold unless a key says otherwise. One that is only ever read names another as its own."""
        return {"architecture": self.name, **self.settings}

    def variant(
        self,
        name: str,
        *,
        hf: Binding,
        gguf: Binding | None = None,
        settings: Mapping[str, Any] = {},
        family: str | None = None,
        wrappers: Mapping[str, Mapping[str, Any]] = {},
        ships_code: bool = False,
    ) -> "Architecture":
        """An architecture that states only what differs from this one. Without `gguf`, llama.cpp does not run it."""
        return Architecture(
            name,
            family or self.family,
            {**self.settings, **settings},
            hf.after(self.hf),
            gguf.after(self.gguf) if gguf and self.gguf else gguf,
            wrappers,
            ships_code,
            (*self.lineage, name),
        )
