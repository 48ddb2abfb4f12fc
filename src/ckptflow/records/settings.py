"""What a user chooses for one conversion, once it has been parsed."""

from typing import Annotated, Any, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Real = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
Level = Literal["none", "tensors", "full"]

LEVELS: tuple[Level, ...] = ("none", "tensors", "full")  # weakest first
DEFAULT_SHARD_BYTES = 5 * 10**9


class Overrides(msgspec.Struct, frozen=True, omit_defaults=True):
    """Facts that the source's files do not state."""

    heads: Count | None = None
    context: Count | None = None
    qkv_parts: Count | None = None
    rope_factor: Real | None = None
    pre_tokenizer: str | None = None


class Target(msgspec.Struct, frozen=True):
    format: str
    dtype: str = "native"
    max_shard_size: int = DEFAULT_SHARD_BYTES
    split: bool = False  # a GGUF is split at `max_shard_size` only if the user gave one
    imatrix: str | None = None  # an absolute path; a manifest has the file's digest in its place
    name: str | None = None  # the model's name, where the format stores one
    card: dict[str, Any] = {}  # model-card metadata, where the format stores it

    def __hash__(self) -> int:
        return hash((self.format, self.dtype, self.max_shard_size))

    @property
    def given_shard_size(self) -> int | None:
        """The `max_shard_size` that asks for this target again."""
        return self.max_shard_size if self.split or self.max_shard_size != DEFAULT_SHARD_BYTES else None
