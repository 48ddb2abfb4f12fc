"""A whole model: its parts, layer by layer, and its two ends."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from ckptflow.records.settings import Count, Real
from ckptflow.spec import names
from ckptflow.spec.convolution import Convolution
from ckptflow.spec.experts import Experts, Routing
from ckptflow.spec.latent import Latent
from ckptflow.spec.layer_inputs import LayerInputs
from ckptflow.spec.linear_attention import LinearAttention
from ckptflow.spec.names import Shapes, module
from ckptflow.spec.parts import Attention, Mlp, Norms
from ckptflow.spec.rope import LongRope, Rope

MAX_LAYERS = 2500

LayerType = Literal["full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv"]
FULL: LayerType = "full_attention"
SLIDING: LayerType = "sliding_attention"
CHUNKED: LayerType = "chunked_attention"
LINEAR: LayerType = "linear_attention"
CONV: LayerType = "conv"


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
    routing: Routing
    latent: Latent
    linear: LinearAttention
    conv: Convolution
    layer_inputs: LayerInputs
    positions: Literal["rope", "learned"] = "rope"
    nope_layers: tuple[int, ...] = ()  # their attention has no RoPE
    layer_scales: bool = False  # each layer's output is multiplied by a number of its own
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
        has_window = SLIDING in self.layer_types or CHUNKED in self.layer_types
        return has_window and (self.attention.window or self.context) < self.context

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts.count) and layer not in self.experts.dense_layers

    def has_mlp(self, layer: int) -> bool:
        return self.experts.beside_mlp or not self.has_experts(layer)

    def has_kv(self, layer: int) -> bool:
        return layer < self.layers - self.attention.shared_kv_layers

    def input_shapes(self) -> Shapes:
        table = module(names.POSITIONS, self.context, self.width) if self.positions == "learned" else {}
        for_layers = self.layer_inputs.input_shapes(self.width, self.layers)
        return module(names.EMBEDDING, self.vocab, self.width) | table | for_layers

    def _attention_shapes(self, layer: int) -> Shapes:
        kind = self.layer_types[layer]
        if kind in (LINEAR, CONV):
            return (self.linear if kind == LINEAR else self.conv).shapes(self.width)
        if self.latent.kv_rank:
            return self.latent.shapes(self.width, self.attention, self.rope.dim)
        attention = self.attention.in_sliding_layer() if kind == SLIDING else self.attention
        return attention.shapes(self.width, has_kv=self.has_kv(layer))

    def layer_shapes(self, layer: int) -> Shapes:
        """In the order in which the layer uses them, which is also their order in a file."""
        norms, width = self.norms, self.width
        return (
            norms.shapes(names.ATTENTION_NORM, width, norms.before_attention)
            | self._attention_shapes(layer)
            | norms.shapes(names.POST_ATTENTION_NORM, width, norms.after_attention)
            | norms.shapes(names.MLP_NORM, width, norms.before_mlp)
            | (self.mlp.shapes(width, has_kv=self.has_kv(layer)) if self.has_mlp(layer) else {})
            | (self.experts.shapes(width, self.routing) if self.has_experts(layer) else {})
            | norms.shapes(names.POST_MLP_NORM, width, norms.after_mlp)
            | self.layer_inputs.shapes(width)
            | (module(names.LAYER_SCALE, 1) if self.layer_scales else {})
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
        if (groups := self.routing.groups) > 1 and (self.experts.count % groups or self.experts.count < 2 * groups):
            yield f"the {self.experts.count} experts do not make {groups} equal groups of two or more"
        if self.linear.value_heads % self.linear.key_heads:
            yield f"the {self.linear.value_heads} value heads are not a multiple of the {self.linear.key_heads} of keys"
        if self.attention.shared_kv_layers >= self.layers:
            yield f"all {self.layers} layers take their keys and values from another"
        scaling = self.rope.scaling
        if isinstance(scaling, LongRope) and {len(scaling.short_factor), len(scaling.long_factor)} != {
            self.rope.dim // 2
        }:
            yield f"longrope needs {self.rope.dim // 2} short factors and as many long ones"
