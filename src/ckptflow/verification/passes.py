"""Runs a network a layer at a time, with one layer's float32 weights in memory."""

from collections.abc import Collection, Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ckptflow.verification.networks.base import Network, Rope
from ckptflow.verification.sample import Sample
from ckptflow.verification.weights import Weight, Weights


class Side(NamedTuple):
    network: Network
    weights: Weights


class Arena:
    """One buffer for every layer of every pass: fresh pages for each would cost more than the arithmetic."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)

    def load(self, weights: Weights, names: dict[str, str], only: Collection[str] | None = None) -> dict[str, Tensor]:
        """With `only`, the other tensors keep the values that the last call gave them."""
        sizes = [-(-prod(weights[name].shape) // 16) * 16 for name in names.values()]  # aligned, for equal arithmetic
        if sum(sizes) > len(self._buffer):
            self._buffer = torch.empty(0)  # free before allocating
            self._buffer = torch.empty(sum(sizes))
        tensors = {}
        for (role, name), room in zip(names.items(), self._buffer[: sum(sizes)].split(sizes), strict=True):
            tensors[role] = room[: prod(weights[name].shape)].view(weights[name].shape)
            if only is None or name in only:
                weights[name].read(tensors[role])
        return tensors


def _pick_rows(weight: Weight, wanted: list[int]) -> Tensor:
    return torch.cat([weight.values(range(row, row + 1)).to(torch.float32, copy=True) for row in wanted])


class Pass:
    """One model's hidden state on its way through the layers."""

    def __init__(self, network: Network, weights: Weights, sample: Sample, eps: float, rope: Rope | None) -> None:
        self.network, self.weights, self._sample, self._eps = network, weights, sample, eps
        self._turns = rope and rope.table(sample.positions)
        self.hidden = _pick_rows(weights[network.EMBEDDING], sample.tokens)
        if network.POSITIONS:
            self.hidden += _pick_rows(weights[network.POSITIONS], sample.positions)

    def advance(self, layer: int, tensors: dict[str, Tensor]) -> None:
        mask = self._sample.mask(self.network.settings.windows.get(layer))
        self.hidden = self.network.run_layer(layer, tensors, self.hidden, self._eps, mask, self._turns)

    def logits(self, vocab: int) -> Tensor:
        normed, head = self.network.final_norm(self.weights, self.hidden, self._eps), self.weights[self.network.HEAD]
        logits = torch.empty(len(normed), vocab)
        for rows, block in row_blocks(head, vocab):
            logits[:, rows.start : rows.stop] = normed @ block.T
        if bias := self.weights.get("lm_head.bias"):
            logits += bias.read()[:vocab]
        return logits


def row_blocks(weight: Weight, count: int) -> Iterator[tuple[range, Tensor]]:
    """The first `count` rows in float32. Those after them are padding."""
    for rows in weight.blocks():
        if kept := range(rows.start, min(rows.stop, count)):
            yield kept, weight.values(rows)[: len(kept)].float()
