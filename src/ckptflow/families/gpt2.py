"""GPT-2: learned positions, LayerNorm, and a bias on everything but the head."""

from typing import ClassVar

from ckptflow.families import base
from ckptflow.families.base import Hyper, Shapes, module


class Gpt2(Hyper, frozen=True, kw_only=True, tag="gpt2"):
    family: ClassVar[str] = "gpt2"

    scale_attention: bool = True
    scale_by_layer: bool = False

    def shapes(self) -> Shapes:
        shapes = super().shapes() | module(base.POSITIONS, self.context, self.width)
        for norm in (base.ATTENTION_NORM, base.MLP_NORM, base.FINAL_NORM):
            shapes |= module(norm, self.width, bias=True)
        for projection in (base.Q, base.K, base.V, base.OUT):
            shapes |= module(projection, self.width, self.width, bias=True)
        shapes |= module(base.UP, self.mlp, self.width, bias=True)
        return shapes | module(base.DOWN, self.width, self.mlp, bias=True)
