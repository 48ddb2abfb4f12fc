"""What the checks need of a format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptflow.containers.state_dict import bare
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.tokenizer import TokenIds
from ckptflow.verification.weights import Library, Weights

Tensors = Mapping[str, Tensor]


class MismatchError(Exception):
    """The files can be read, but cannot be the source's model."""


class Given(NamedTuple):
    """What a format may not record, and so takes from the source or the user."""

    heads: int
    context: int
    rope_factor: float | None
    qkv_parts: int | None
    model_type: str | None


class Rope(NamedTuple):
    frequencies: Tensor  # float64, one for each pair of dimensions
    gain: float = 1.0

    def table(self, positions: list[int]) -> tuple[Tensor, Tensor]:
        angles = torch.tensor(positions, dtype=torch.float64)[:, None] * self.frequencies
        return (angles.cos() * self.gain).float(), (angles.sin() * self.gain).float()


def plain_frequencies(theta: float, size: int) -> Tensor:
    return torch.pow(theta, -torch.arange(0, size, 2, dtype=torch.float64) / size)


def llama3_frequencies(frequencies: Tensor, factor: float, low: float, high: float, original: int) -> Tensor:
    kept = ((original * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
    return frequencies * kept + frequencies / factor * (1 - kept)


class Settings(NamedTuple):
    """The hyper-parameters, as the format's own program would read them."""

    vocab: int
    width: int
    layers: int
    heads: int
    head_dim: int
    context: int
    eps: float
    activation: str
    rope: Rope | None = None
    windows: Mapping[int, int] = {}  # by layer
    attention_scaling: str = "by head size"
    rope_beyond_context: str = "unchanged"


class Network(ABC):
    """Tensor names are bare: without `model.`, `transformer.` or a wrapper's mark."""

    EMBEDDING: str
    HEAD: str
    POSITIONS = ""

    settings: Settings
    ids = TokenIds()
    is_tied = False
    hides_padding = False  # its program stores rows beyond the vocabulary, and gives them no logits

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None: ...

    @classmethod
    def open(cls, checkpoint: Checkpoint, library: Library, or_ours: bool) -> Weights:
        return {bare(k): v for k, v in library.state_dict(checkpoint.weights.values(), or_ours=or_ours).items()}

    def with_both_ends(self, weights: Weights) -> Weights:
        """A tied model may store its embedding, its head or both."""
        shared = weights.get(self.EMBEDDING) or weights.get(self.HEAD)
        return {self.EMBEDDING: shared, self.HEAD: shared} | weights if self.is_tied and shared else weights

    @abstractmethod
    def layer_names(self, layer: int) -> dict[str, str]:
        """The tensors that `run_layer` takes: its own name for each -> the stored name."""

    @abstractmethod
    def run_layer(self, layer: int, tensors: Tensors, hidden: Tensor, eps: float, mask: Tensor, turns: Any) -> Tensor:
        """`hidden` is [tokens, width], and `turns` is `Rope.table`."""

    @abstractmethod
    def final_norm(self, weights: Weights, hidden: Tensor, eps: float) -> Tensor: ...
