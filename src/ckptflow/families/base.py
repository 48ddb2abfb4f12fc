"""What the families share. A canonical matrix is [out, in], and `{i}` in a name is the layer."""

from collections.abc import Iterator
from typing import ClassVar

import msgspec

EMBEDDING, POSITIONS, FINAL_NORM, HEAD = "embedding", "positions", "final_norm", "head"
ATTENTION_NORM, MLP_NORM = "{i}.attention_norm", "{i}.mlp_norm"
Q, K, V, OUT, Q_NORM, K_NORM = "{i}.q", "{i}.k", "{i}.v", "{i}.out", "{i}.q_norm", "{i}.k_norm"
GATE, UP, DOWN = "{i}.gate", "{i}.up", "{i}.down"

Shapes = dict[str, tuple[int, ...]]


def module(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


class Hyper(msgspec.Struct, frozen=True, kw_only=True, tag_field="family"):
    family: ClassVar[str]

    vocab: int
    width: int
    layers: int
    heads: int
    mlp: int
    context: int
    eps: float
    activation: str  # as transformers names it
    tied: bool

    @property
    def head(self) -> str:
        """What a format that always stores a head puts there."""
        return EMBEDDING if self.tied else HEAD

    def shapes(self) -> Shapes:
        return module(EMBEDDING, self.vocab, self.width) | ({} if self.tied else module(HEAD, self.vocab, self.width))

    def contradictions(self) -> Iterator[str]:
        if self.width % self.heads:
            yield f"the width {self.width} is not a multiple of the {self.heads} heads"


class Opaque(msgspec.Struct, frozen=True, tag_field="family", tag="other"):
    """An architecture outside the families. Its tensors keep their names."""

    family: ClassVar[str] = "other"

    reason: str
