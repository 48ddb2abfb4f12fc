"""A tensor that is read a few rows at a time, wherever its numbers come from."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ckptflow.containers.stored import as_matrix

BLOCK_VALUES = 1 << 20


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

    def blocks(self) -> Iterator[range]:
        height, width = as_matrix(self.shape)
        step = 1 << max(1, BLOCK_VALUES // max(1, width)).bit_length() - 1
        return (range(top, min(top + step, height)) for top in range(0, height if width else 0, step))

    def values(self, rows: range) -> Tensor:
        """The rows as a matrix, in the weight's own dtype if torch has it, and otherwise in float32."""
        return (self.decode or self.raw)(rows)

    def read(self, out: Tensor | None = None) -> Tensor:
        """All of it, as float32."""
        out = torch.empty(self.shape) if out is None else out
        for rows in self.blocks():
            rows_of(out, rows).copy_(self.values(rows))
        return out


Weights = dict[str, Weight]


def rows_of(tensor: Tensor, rows: range) -> Tensor:
    return tensor.reshape(as_matrix(tuple(tensor.shape)))[rows.start : rows.stop]
