"""Plain forward passes for the formats that transformers does not run. The golden logits pin them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ckptflow.verification.networks.base import Network, Tensors
from ckptflow.verification.weights import Weights


def _linear(tensors: Tensors, name: str, hidden: Tensor) -> Tensor:
    return functional.linear(hidden, tensors[name], tensors.get(f"{name} bias"))


def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Each is [tokens, heads, head size]."""
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = torch.einsum("thd,shd->hts", query, key) * query.shape[-1] ** -0.5 + mask
    return torch.einsum("hts,shd->thd", scores.softmax(-1), value).flatten(1)


class _Reference(Network):
    layer: Mapping[str, str]  # a tensor's role in the pass -> its name, with {} for the layer

    def layer_names(self, layer: int) -> dict[str, str]:
        return {role: name.format(layer) for role, name in self.layer.items()}


class LlamaReference(_Reference):
    FINAL_NORM: str
    turns_neighbours: bool  # RoPE pairs dimensions 2i and 2i+1, not i and i + half
    kv_heads: int

    def _turn(self, heads: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
        cos, sin = (part[:, None, :] for part in turns)
        x, y = (heads[..., 0::2], heads[..., 1::2]) if self.turns_neighbours else heads.chunk(2, dim=-1)
        return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)  # Q and K share this order, so it is free

    def run_layer(self, layer: int, tensors: Tensors, hidden: Tensor, eps: float, mask: Tensor, turns: Any) -> Tensor:
        counts, size = (self.settings.heads, self.kv_heads, self.kv_heads), self.settings.head_dim
        normed = _rms_norm(hidden, tensors["attention norm"], eps)
        if "qkv" in tensors:
            fused = _linear(tensors, "qkv", normed)
        else:
            fused = torch.cat([_linear(tensors, name, normed) for name in "qkv"], dim=-1)
        query, key, value = fused.unflatten(-1, (sum(counts), size)).split(counts, dim=1)
        if "q norm" in tensors:
            query, key = _rms_norm(query, tensors["q norm"], eps), _rms_norm(key, tensors["k norm"], eps)
        hidden = hidden + _linear(
            tensors, "out", _attend(self._turn(query, turns), self._turn(key, turns), value, mask)
        )
        normed = _rms_norm(hidden, tensors["mlp norm"], eps)
        gated = functional.silu(_linear(tensors, "gate", normed)) * _linear(tensors, "up", normed)
        return hidden + _linear(tensors, "down", gated)

    def final_norm(self, weights: Weights, hidden: Tensor, eps: float) -> Tensor:
        return _rms_norm(hidden, weights[self.FINAL_NORM].read(), eps)


class Gpt2Reference(_Reference):
    FINAL_NORM: tuple[str, str]

    def run_layer(self, layer: int, tensors: Tensors, hidden: Tensor, eps: float, mask: Tensor, turns: Any) -> Tensor:
        def norm(name: str, hidden: Tensor) -> Tensor:
            return functional.layer_norm(hidden, hidden.shape[-1:], tensors[name], tensors[f"{name} bias"], eps)

        fused = _linear(tensors, "qkv", norm("attention norm", hidden))
        query, key, value = fused.unflatten(-1, (3, self.settings.heads, -1)).unbind(1)
        hidden = hidden + _linear(tensors, "out", _attend(query, key, value, mask))
        raised = functional.gelu(_linear(tensors, "up", norm("mlp norm", hidden)), approximate="tanh")
        return hidden + _linear(tensors, "down", raised)

    def final_norm(self, weights: Weights, hidden: Tensor, eps: float) -> Tensor:
        weight, bias = (weights[name].read() for name in self.FINAL_NORM)
        return functional.layer_norm(hidden, hidden.shape[-1:], weight, bias, eps)


def with_biases(layer: Mapping[str, str], *roles: str) -> dict[str, str]:
    return {**layer, **{f"{role} bias": layer[role].replace(".weight", ".bias") for role in roles}}
