"""LLaMA, Mistral, Qwen2 and Qwen3. Canonical Q and K rows are in transformers' order."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ckptflow.families import base
from ckptflow.families.base import Hyper, Shapes, module


class Llama(Hyper, frozen=True, kw_only=True, tag="llama"):
    family: ClassVar[str] = "llama"

    activation: str = "silu"
    kv_heads: int
    head_dim: int
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] = {}  # `rope_type` and its parameters, as transformers names them
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    window_layers: tuple[int, ...] = ()

    @property
    def rope_type(self) -> str:
        return str(self.rope_scaling.get("rope_type", "default"))

    @property
    def has_bias(self) -> bool:
        return self.qkv_bias or self.out_bias or self.mlp_bias

    @property
    def is_windowed(self) -> bool:
        """A window as long as the context hides nothing."""
        return bool(self.window_layers and self.window and self.window < self.context)

    @property
    def architecture(self) -> str:
        """The plainest of transformers' architectures that has these features."""
        if self.qk_norm:
            return "qwen3"
        if self.qkv_bias and not self.out_bias:
            return "qwen2"
        return "mistral" if self.is_windowed or self.width % self.heads else "llama"

    def shapes(self) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = super().shapes() | module(base.OUT, self.width, queries, bias=self.out_bias)
        for norm in (base.ATTENTION_NORM, base.MLP_NORM, base.FINAL_NORM):
            shapes |= module(norm, self.width)
        for projection, rows in ((base.Q, queries), (base.K, keys), (base.V, keys)):
            shapes |= module(projection, rows, self.width, bias=self.qkv_bias)
        for projection in (base.GATE, base.UP):
            shapes |= module(projection, self.mlp, self.width, bias=self.mlp_bias)
        if self.qk_norm:
            shapes |= module(base.Q_NORM, self.head_dim) | module(base.K_NORM, self.head_dim)
        return shapes | module(base.DOWN, self.width, self.mlp, bias=self.mlp_bias)

    def contradictions(self) -> Iterator[str]:
        if self.heads % self.kv_heads:
            yield f"the {self.heads} heads are not a multiple of the {self.kv_heads} K/V heads"
        if self.head_dim % 2 or not self.head_dim:
            yield f"{self.heads} heads make a head size of {self.head_dim}, and RoPE needs an even one"


def llama3_scaling(factor: float, low: float = 1.0, high: float = 4.0, original: int = 8192) -> dict[str, Any]:
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": original,
    }
