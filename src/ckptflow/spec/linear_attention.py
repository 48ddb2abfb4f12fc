"""Linear attention by the gated delta rule, after a short convolution of Q, K and V."""

import msgspec

from ckptflow.records.settings import Count
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module


class LinearAttention(msgspec.Struct, frozen=True, kw_only=True):
    key_heads: Count = 1
    value_heads: Count = 1
    key_dim: Count = 1
    value_dim: Count = 1
    kernel: Count = 1

    def shapes(self, width: int) -> Shapes:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return (
            module(names.LINEAR_Q, keys, width)
            | module(names.LINEAR_K, keys, width)
            | module(names.LINEAR_V, values, width)
            | module(names.LINEAR_GATE, values, width)
            | module(names.LINEAR_QK_KERNEL, 2 * keys, self.kernel)
            | module(names.LINEAR_V_KERNEL, values, self.kernel)
            | module(names.LINEAR_BETA, self.value_heads, width)
            | module(names.LINEAR_ALPHA, self.value_heads, width)
            | module(names.LINEAR_LOG_DECAY, self.value_heads)
            | {f"{names.LINEAR_STEP}.bias": (self.value_heads,)}
            | module(names.LINEAR_NORM, self.value_dim)  # which never has the other norms' offset
            | module(names.LINEAR_OUT, width, values)
        )
