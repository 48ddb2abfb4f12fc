"""A whole model: its parts, layer by layer, and its two ends."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from ckptflow.records.settings import Count, Real
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module
from ckptflow.spec.parts import Attention, Experts, Mlp, Norms
from ckptflow.spec.rope import Rope

MAX_LAYERS = 2500

LayerType = Literal["full_attention", "sliding_attention"]
FULL: LayerType = "full_attention"
SLIDING: LayerType = "sliding_attention"


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    architecture: str  # the name of its declaration
    vocab: Count
    width: Count
    layers: Annotated[int, msgspec.Meta(gt=0, le=MAX_LAYERS)]
    context: Count
    layer_types: tuple[LayerType, ...]
    norms: Norms
    attention: Attention
    rope: Rope
    local_rope: Rope  # of the sliding layers
    mlp: Mlp
    experts: Experts
    positions: Literal["rope", "learned"] = "rope"
    parallel_residual: bool = False  # attention and the MLP both start from the layer's input
    embedding_scale: Real = 1.0
    residual_scale: Real = 1.0  # of what each part adds to the hidden state
    tied: bool = False
    head_bias: bool = False
    logit_divisor: Real = 1.0
    logit_softcap: Real | None = None

    @property
    def window_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer, kind in enumerate(self.layer_types) if kind == SLIDING)

    @property
    def is_windowed(self) -> bool:
        """A window as long as the context hides nothing."""
        return SLIDING in self.layer_types and (self.attention.window or self.context) < self.context

    def input_shapes(self) -> Shapes:
        table = module(names.POSITIONS, self.context, self.width) if self.positions == "learned" else {}
        return module(names.EMBEDDING, self.vocab, self.width) | table

    def layer_shapes(self, layer: int) -> Shapes:
        """In the order in which the layer uses them, which is also their order in a file."""
        norms, width = self.norms, self.width
        return (
            norms.shapes(names.ATTENTION_NORM, width, norms.before_attention)
            | self.attention.shapes(width)
            | norms.shapes(names.POST_ATTENTION_NORM, width, norms.after_attention)
            | norms.shapes(names.MLP_NORM, width, norms.before_mlp)
            | (self.experts if self.experts.count else self.mlp).shapes(width)
            | norms.shapes(names.POST_MLP_NORM, width, norms.after_mlp)
        )

    def output_shapes(self) -> Shapes:
        shapes = self.norms.shapes(names.FINAL_NORM, self.width)
        shapes |= {} if self.tied else module(names.HEAD, self.vocab, self.width)
        return shapes | ({f"{names.HEAD}.bias": (self.vocab,)} if self.head_bias else {})

    def contradictions(self) -> Iterator[str]:
        heads, kv_heads, head_dim = self.attention.heads, self.attention.kv_heads, self.attention.head_dim
        if self.norms.kind == "layer" and self.width % heads:
            yield f"the width {self.width} is not a multiple of the {heads} heads"
        if heads % kv_heads:
            yield f"the {heads} heads are not a multiple of the {kv_heads} K/V heads"
        if self.positions == "rope" and (self.rope.dim % 2 or not 0 < self.rope.dim <= head_dim):
            yield f"RoPE turns {self.rope.dim} dimensions in a head of {head_dim}, and needs an even number that fits"
        if len(self.layer_types) != self.layers:
            yield f"layer_types lists {len(self.layer_types)} layers, and the model has {self.layers}"
        if self.experts.count and not 0 < self.experts.used <= self.experts.count:
            yield f"each token cannot use {self.experts.used} of {self.experts.count} experts"
