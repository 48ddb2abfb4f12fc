"""GPT-J and CodeGen: partial RoPE, and attention beside the MLP under one norm."""

from collections.abc import Iterator
from typing import ClassVar

from ckptflow.families import base
from ckptflow.families.base import Hyper, Shapes, module


class GptJ(Hyper, frozen=True, kw_only=True, tag="gptj"):
    family: ClassVar[str] = "gptj"

    rotary_dim: int

    def shapes(self) -> Shapes:
        shapes = super().shapes() | {f"{base.HEAD}.bias": (self.vocab,)}
        for norm in (base.ATTENTION_NORM, base.FINAL_NORM):
            shapes |= module(norm, self.width, bias=True)
        for projection in (base.Q, base.K, base.V, base.OUT):
            shapes |= module(projection, self.width, self.width)
        shapes |= module(base.UP, self.mlp, self.width, bias=True)
        return shapes | module(base.DOWN, self.width, self.mlp, bias=True)

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if self.rotary_dim % 2 or self.rotary_dim > self.width // self.heads:
            yield f"rotary_dim {self.rotary_dim} is odd or wider than a head ({self.width // self.heads})"
