"""A tensor that is read a few rows at a time, wherever its numbers come from."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptflow.containers.stored import as_matrix

BLOCK_VALUES = 1 << 19  # larger blocks leave the cache, and cost fresh pages each time


class Weight(NamedTuple):
    """Its rows are those of `as_matrix`: a vector is a column, and experts lie one below another.

    Several threads call its functions at once, with any range of rows, and never write to what they return.
    """

    shape: tuple[int, ...]  # of the values, however they are packed
    dtype: str
    raw: Callable[[range], Tensor]  # the rows as they are stored: values, or a quantised dtype's bytes
    decode: Callable[[range], Tensor] | None = None  # the rows in float32, if `raw` does not give values
    multiply: Callable[[Tensor, range], Tensor] | None = None  # inputs @ rows.T, for an adapter that runs unmerged
    is_computed: bool = False  # merged or dequantised, so another implementation may differ by float32 noise

    def blocks(self, values: int = BLOCK_VALUES) -> Iterator[range]:
        """Ranges of rows that cover it, each of at most about this many values."""
        height, width = as_matrix(self.shape)
        step = 1 << max(1, values // max(1, width)).bit_length() - 1
        return (range(top, min(top + step, height)) for top in range(0, height if width else 0, step))

    def values(self, rows: range) -> Tensor:
        """The rows as a matrix, in the weight's own dtype if torch has it, and otherwise in float32."""
        return (self.decode or self.raw)(rows)

    def read(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """All of it."""
        out = torch.empty(self.shape, dtype=dtype)
        for rows in self.blocks():
            rows_of(out, rows).copy_(self.values(rows))
        return out


Weights = dict[str, Weight]


def rows_of(tensor: Tensor, rows: range) -> Tensor:
    return tensor.reshape(as_matrix(tuple(tensor.shape)))[rows.start : rows.stop]


def bits_of(values: Tensor) -> np.ndarray:
    return values.contiguous().view(getattr(torch, f"int{8 * values.itemsize}")).numpy()


def are_identical(first: Tensor, second: Tensor) -> bool:
    """Bit for bit, once both have one dtype. numpy does this ten times as fast as `torch.equal`."""
    if first.dtype != second.dtype:
        first, second = first.float(), second.float()
    left, right = bits_of(first), bits_of(second)
    if left.shape == right.shape and left.nbytes % 8 == 0:
        left, right = left.reshape(-1).view(np.int64), right.reshape(-1).view(np.int64)
    return np.array_equal(left, right)
