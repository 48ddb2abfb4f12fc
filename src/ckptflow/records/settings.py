"""What a user chooses for one conversion, once it has been parsed."""

from typing import Annotated, Literal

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
