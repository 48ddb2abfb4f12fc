"""The parts of most layers. Each has its settings, and knows the shapes of its tensors in a model of a given width."""

from typing import Annotated, Literal, Self

import msgspec
from msgspec.structs import replace

from ckptflow.records.settings import Count, Real
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module

Size = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]  # 0 where the model has no such part


class Norms(msgspec.Struct, frozen=True, kw_only=True):
    eps: Real
    kind: Literal["rms", "layer", "layer without bias"] = "rms"  # a layer norm also subtracts the mean
    offset: float = 0.0  # a norm multiplies by this plus its weight
    before_attention: bool = True
    after_attention: bool = False
    before_mlp: bool = True
    after_mlp: bool = False

    def shapes(self, name: str, width: int, is_present: bool = True) -> Shapes:
        return module(name, width, bias=self.kind == "layer") if is_present else {}


class Temperature(msgspec.Struct, frozen=True):
    """Queries grow with the position: by `scale` times the logarithm of the number of `length`s that have begun."""

    scale: float
    length: Count


class Attention(msgspec.Struct, frozen=True, kw_only=True):
    heads: Count
    kv_heads: Count
    head_dim: Count
    scale: Real  # of the scores
    scale_by_layer: bool = False  # the scores are also divided by the layer's number
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["per head", "over all heads", "without weights"] | None = None
    window: Count | None = None  # of the sliding layers, or the length of a chunk
    softcap: Real | None = None
    gated: bool = False  # in Q, each head's rows are followed by as many for a gate on its output
    sinks: bool = False  # each head has a learned score that takes part in the softmax
    temperature: Temperature | None = None
    local_head_dim: Count | None = None  # of the sliding layers, where it is set apart
    local_kv_heads: Count | None = None
    values_are_keys: bool = False  # the full layers have no V
    shared_kv_layers: Size = 0  # so many last layers take the keys and values of the last earlier one of their type

    def in_sliding_layer(self) -> Self:
        head_dim, kv_heads = self.local_head_dim or self.head_dim, self.local_kv_heads or self.kv_heads
        return replace(self, head_dim=head_dim, kv_heads=kv_heads, values_are_keys=False)

    def shapes(self, width: int, *, has_kv: bool = True) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = module(names.Q, queries * (2 if self.gated else 1), width, bias=self.qkv_bias)
        for name in (names.K, names.V)[: 1 if self.values_are_keys else 2] if has_kv else ():
            shapes |= module(name, keys, width, bias=self.qkv_bias)
        if self.qk_norm in ("per head", "over all heads"):
            for name, rows in ((names.Q_NORM, queries), (names.K_NORM, keys))[: 2 if has_kv else 1]:
                shapes |= module(name, self.head_dim if self.qk_norm == "per head" else rows)
        shapes |= module(names.SINKS, self.heads) if self.sinks else {}
        return shapes | module(names.OUT, width, queries, bias=self.out_bias)


class Mlp(msgspec.Struct, frozen=True, kw_only=True):
    width: Count
    activation: str = "silu"  # as transformers names it; the experts share it
    gated: bool = True
    bias: bool = False
    doubles_with_shared_kv: bool = False  # it is twice as wide in the layers that have no keys of their own

    def shapes(self, width: int, *, has_kv: bool = True) -> Shapes:
        inner = self.width * (2 if self.doubles_with_shared_kv and not has_kv else 1)
        gate = module(names.GATE, inner, width, bias=self.bias) if self.gated else {}
        up = module(names.UP, inner, width, bias=self.bias)
        return gate | up | module(names.DOWN, width, inner, bias=self.bias)
