"""The parts of a layer. Each has its settings, and knows the shapes of its tensors in a model of a given width."""

from typing import Annotated, Literal

import msgspec

from ckptflow.records.settings import Count, Real
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module

MAX_EXPERTS = 4096


class Norms(msgspec.Struct, frozen=True, kw_only=True):
    eps: Real
    kind: Literal["rms", "layer"] = "rms"  # a layer norm also subtracts the mean, and has a bias
    offset: float = 0.0  # a norm multiplies by this plus its weight
    before_attention: bool = True
    after_attention: bool = False
    before_mlp: bool = True
    after_mlp: bool = False

    def shapes(self, name: str, width: int, is_present: bool = True) -> Shapes:
        return module(name, width, bias=self.kind == "layer") if is_present else {}


class Attention(msgspec.Struct, frozen=True, kw_only=True):
    heads: Count
    kv_heads: Count
    head_dim: Count
    scale: Real  # of the scores
    scale_by_layer: bool = False  # the scores are also divided by the layer's number
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["per head", "over all heads"] | None = None
    window: Count | None = None  # of the sliding layers
    softcap: Real | None = None

    def shapes(self, width: int) -> Shapes:
        queries, keys, shapes = self.heads * self.head_dim, self.kv_heads * self.head_dim, Shapes()
        for name, rows in ((names.Q, queries), (names.K, keys), (names.V, keys)):
            shapes |= module(name, rows, width, bias=self.qkv_bias)
        for name, rows in ((names.Q_NORM, queries), (names.K_NORM, keys)) if self.qk_norm else ():
            shapes |= module(name, self.head_dim if self.qk_norm == "per head" else rows)
        return shapes | module(names.OUT, width, queries, bias=self.out_bias)


class Mlp(msgspec.Struct, frozen=True, kw_only=True):
    width: Count
    activation: str = "silu"  # as transformers names it; the experts share it
    gated: bool = True
    bias: bool = False

    def shapes(self, width: int) -> Shapes:
        gate = module(names.GATE, self.width, width, bias=self.bias) if self.gated else {}
        up = module(names.UP, self.width, width, bias=self.bias)
        return gate | up | module(names.DOWN, width, self.width, bias=self.bias)


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    """Gated MLPs, of which a router picks a few for each token. They take the place of the MLP."""

    width: Count
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_EXPERTS)] = 0
    used: Annotated[int, msgspec.Meta(ge=0)] = 0

    def shapes(self, width: int) -> Shapes:
        shapes = module(names.ROUTER, self.count, width)
        for name in (names.EXPERT_GATE, names.EXPERT_UP):
            shapes |= module(name, self.width, width)
        return shapes | module(names.EXPERT_DOWN, width, self.width)
