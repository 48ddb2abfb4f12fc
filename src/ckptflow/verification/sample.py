"""The input of the forward passes."""

import random
from typing import NamedTuple

import torch

TOKENS = 64


class Sample(NamedTuple):
    tokens: list[int]
    positions: list[int]

    def mask(self, window: int | None) -> torch.Tensor:
        """Explicit, because transformers would take the gaps in the positions for packed sequences."""
        positions = torch.tensor(self.positions)
        distance = positions[:, None] - positions[None, :]
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        return torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)


def seeded_sample(vocab: int, context: int) -> Sample:
    """Half in a row from the start, half spread to the end of the context, where a wrong RoPE shows most."""
    count = min(TOKENS, context)
    run, spread = count // 2, count - count // 2
    positions = [*range(run), *(run - 1 + (context - run) * (n + 1) // spread for n in range(spread))]
    generator = random.Random(0)
    return Sample([int(generator.random() * vocab) for _ in positions], positions)
