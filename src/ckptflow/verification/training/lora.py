"""A weight with a low-rank adapter beside it. Inputs pass through the two separately, as they did in training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.weight import Weight, Weights

Matrix = Callable[[], Tensor]


@lru_cache(maxsize=8)  # every block of a weight's rows needs the same few
def whole(weight: Weight) -> Tensor:
    return weight.read()


@dataclass(frozen=True, eq=False)
class _Lora:
    base: Weight
    up: Matrix
    down: Matrix
    scale: float
    magnitudes: Weight | None
    magnitude_axis: int

    def _sum(self, rows: range) -> Tensor:
        return (self.up()[rows.start : rows.stop] @ self.down()).mul_(self.scale).add_(self.base.values(rows))

    @cached_property
    def _gains(self) -> Tensor:
        assert self.magnitudes
        squares = [self._sum(rows).square().sum(1 - self.magnitude_axis) for rows in self.base.blocks()]
        lengths = (torch.stack(squares).sum(0) if self.magnitude_axis else torch.cat(squares)).sqrt()
        return self.magnitudes.read() / lengths

    def __call__(self, rows: range) -> Tensor:
        if not self.magnitudes:
            return self._sum(rows)
        return self._sum(rows) * (self._gains if self.magnitude_axis else self._gains[rows.start : rows.stop, None])

    def multiply(self, inputs: Tensor, rows: range) -> Tensor:
        inputs = inputs * self._gains if self.magnitudes and self.magnitude_axis else inputs
        adapter = inputs @ self.down().T @ self.up()[rows.start : rows.stop].T
        # As in `Workers.multiply`: on some processors oneDNN is twice as fast.
        prepared = inputs.contiguous().to_mkldnn() if torch.backends.mkldnn.is_available() else inputs
        outputs = functional.linear(prepared, self.base.values(rows).float()).to_dense() + self.scale * adapter
        return outputs * self._gains[rows.start : rows.stop] if self.magnitudes and not self.magnitude_axis else outputs


@dataclass(frozen=True, eq=False)
class _Changed:
    base: Weight
    changed: Weight

    def __call__(self, rows: range) -> Tensor:
        return self.changed.values(rows)


def with_lora(
    base: Weight, up: Matrix, down: Matrix, scale: float, magnitudes: Weight | None = None, magnitude_axis: int = 0
) -> Weight:
    """base + scale × up @ down. DoRA's `magnitudes` are the lengths of its rows (axis 0) or its columns (axis 1)."""
    lora = _Lora(base, up, down, scale, magnitudes, magnitude_axis)
    return Weight(base.shape, "float32", lora, multiply=lora.multiply, is_computed=True)


def changed_from(base: Weight, changed: Weight) -> Weight:
    """Remembers the base, for `without_updates`."""
    return changed._replace(raw=_Changed(base, changed), decode=None) if base.shape == changed.shape else changed


def without_updates(weights: Weights) -> Weights:
    """The base model, as far as it has the adapted one's shapes."""
    return {name: w.raw.base if isinstance(w.raw, _Changed) else w for name, w in weights.items()}


def misfit(name: str) -> MismatchError:
    return MismatchError(f"the adapter's {name} has no place in its base")
