"""Where a checkpoint's files are and where they came from: the `download` stage's record."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from ckptflow.errors import ResourceError
from ckptflow.records.digests import FileIdentity

TOKENIZER_ABOVE = "../tokenizer.model"
TEMPLATE_FOLDER = "additional_chat_templates"
LEGAL = re.compile(
    r"(?i)(?!.*\.(py|json)$)([\w. -]+[_. -])?(licen[cs]es?|notices?|copying|copyright|use_policy)([_. -][\w. -]+|/.+)?"
)


class NotCachedError(ResourceError):
    """A listed file would have to be downloaded, and offline mode is on."""


class Listing(Protocol):
    """One folder, on disk or on the Hub."""

    @property
    def label(self) -> str:
        """How messages name the folder."""

    @property
    def names(self) -> Collection[str]:
        """Its files and those in `TEMPLATE_FOLDER`, as relative names; `TOKENIZER_ABOVE` too if it exists."""

    @property
    def tree(self) -> Mapping[str, int]:
        """The size of each file at any depth, or 0 if it is unknown. A subfolder too full to list is `NAME/`."""

    @property
    def legal(self) -> Collection[str]:
        """The licences and notices that apply to it."""

    @property
    def is_local(self) -> bool: ...

    def parent(self) -> "Listing | None": ...

    def fetch(self, name: str) -> Path:
        """The absolute local path of a listed file, which is downloaded first if need be."""


class Checkpoint(msgspec.Struct, frozen=True):
    """The files that a conversion reads, each as name -> absolute path."""

    format: str  # the on-disk convention; `hf` stands for gptj and codegen too
    weights: dict[str, str]
    configs: dict[str, str]  # hyper-parameters, a shard index
    tokenizer: dict[str, str]  # with the chat template and generation_config.json
    notes: list[str] = []  # on a choice between several models in one folder
    adapter: dict[str, str] = {}  # an adapter's config and weights; the fields above then describe its base
    extras: dict[str, str] = {}  # the other files that may travel, such as LICENSE and 1_Pooling/config.json
    left: dict[str, str] = {}  # name -> why a file or subfolder travels to no format
    from_base: list[str] = []  # the names of the files that the base supplied

    @property
    def place(self) -> Path:
        """How messages name it: by its only weight file or a split GGUF's first part, or else by its folder."""
        first = Path(min(self.weights.values()))
        return first.parent if self.format != "gguf" and (self.configs or len(self.weights) > 1) else first

    @property
    def files(self) -> dict[str, str]:
        return self.extras | self.adapter | self.weights | self.configs | self.tokenizer

    @property
    def paths(self) -> list[Path]:
        return [Path(path) for path in self.files.values()]


class Copy(msgspec.Struct, frozen=True):
    """A file that goes into a result byte for byte."""

    path: str


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """What identifies a source anywhere and at any time: no local path, no time, no credential."""

    kind: Literal["local", "hub", "url"]
    address: str | None = None  # hf://ORG/REPO[/FILE], hf://datasets/…, or a URL without credentials or query
    commit: str | None = None
    license: str | None = None  # the id in the source's model card
    files: dict[str, FileIdentity] = {}  # the content, unless a commit already pins it
    card: dict[str, Any] = {}  # the rest of that card's metadata, as far as it holds for a converted model


class Source(msgspec.Struct, frozen=True):
    checkpoint: Checkpoint
    origin: Origin
    tokenizer_origin: Origin | None = None  # set when the tokenizer comes from elsewhere
    base_origin: Origin | None = None  # an adapter's base, or what gave a sharded checkpoint its config
