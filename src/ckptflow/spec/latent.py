"""Latent attention: every head's keys and values are made from one short vector for each token."""

import msgspec

from ckptflow.records.settings import Count, Real
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module
from ckptflow.spec.parts import Attention, Size


class Latent(msgspec.Struct, frozen=True, kw_only=True):
    """The last `rope.dim` of a head's `attention.head_dim` dimensions are turned, and all heads share their key."""

    kv_rank: Size = 0
    q_rank: Count | None = None
    value_dim: Size = 0
    eps: Real = 1e-6  # of the norms on the short vectors

    def shapes(self, width: int, attention: Attention, rope_dim: int) -> Shapes:
        heads, bias, shapes = attention.heads, attention.qkv_bias, Shapes()
        if self.q_rank:
            shapes = module(names.Q_DOWN, self.q_rank, width, bias=bias) | module(names.Q_DOWN_NORM, self.q_rank)
        return (
            shapes
            | module(names.Q, heads * attention.head_dim, self.q_rank or width)
            | module(names.KV_DOWN, self.kv_rank + rope_dim, width, bias=bias)
            | module(names.KV_DOWN_NORM, self.kv_rank)
            | module(names.K_UP, heads * (attention.head_dim - rope_dim), self.kv_rank)
            | module(names.V_UP, heads * self.value_dim, self.kv_rank)
            | module(names.OUT, width, heads * self.value_dim, bias=attention.out_bias)
        )
