"""How far float32 arithmetic may move a result, and comparisons that allow for it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ckptflow.containers.stored import as_matrix
from ckptflow.errors import some
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.shaping import untransposed
from ckptflow.verification.weight import Weight, Weights, are_identical
from ckptflow.verification.workers import Workers

ROUNDINGS = 128  # how many float32 steps of the largest logit one layer may be off: see docs/verification.md


def relative_tolerance(layers: int) -> float:
    return ROUNDINGS * torch.finfo(torch.float32).eps * math.sqrt(layers + 1)


def position_errors(expected: Tensor, found: Tensor) -> Tensor:
    if expected.shape != found.shape:
        raise MismatchError(f"the hidden state has shape {list(found.shape)}, not {list(expected.shape)}")
    errors: Tensor = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return errors


def is_noise(expected: Tensor, found: Tensor) -> bool:
    return expected.shape == found.shape and bool((position_errors(expected, found) <= relative_tolerance(0)).all())


def first_difference(source: Weight, planned: Weight, workers: Workers, scale: float = 1) -> range | None:
    """Among the rows that both have."""
    source, planned = untransposed(source, planned) or (source, planned)
    if source.shape[1:] != planned.shape[1:]:
        return range(as_matrix(source.shape)[0])

    def differing(rows: range) -> range | None:
        expected, found = source.values(rows), planned.values(rows)
        expected = expected if scale == 1 else expected.float() * scale
        if are_identical(expected, found) or torch.equal(expected.double(), found.double()):
            return None
        is_computed = source.is_computed or planned.is_computed
        return None if is_computed and is_noise(expected.float(), found.float()) else rows

    shorter = min(source, planned, key=lambda weight: weight.shape[:1])
    return next(filter(None, list(workers.over_blocks(differing, shorter))), None)


def computed_differences(source: Weights, planned: Weights, workers: Workers) -> Iterator[str]:
    """Merged or dequantised weights against their second reading, for a model that no forward pass can judge."""
    computed = [name for name, weight in source.items() if weight.is_computed and name in planned]
    if differing := [name for name in computed if first_difference(source[name], planned[name], workers)]:
        yield f"weights are not the source's: {some(differing)}"
