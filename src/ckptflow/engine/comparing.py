"""Compares two views of a source: a head with its embedding, or what several shards repeat."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from ckptflow.encodings.bits import Array
from ckptflow.engine.assembly import Assembler
from ckptflow.plan.view import View
from ckptflow.values import Tensor
from ckptflow.values.reading import Reader


def _are_the_same_bytes(stored: Mapping[str, Tensor], first: View, second: View) -> bool:
    def places(view: View) -> object:
        return replace(view, pieces=()), [(stored[piece.tensor], replace(piece, tensor="")) for piece in view.pieces]

    return places(first) == places(second)


def _differing_chunks(stored: Mapping[str, Tensor], first: View, second: View) -> Iterator[tuple[Array, Array]]:
    if _are_the_same_bytes(stored, first, second):
        return
    with Reader(stored[piece.tensor] for piece in (*first.pieces, *second.pieces)) as reader:
        assembler, is_intact = Assembler(stored, reader), False
        for rows in assembler.chunks(first):
            with np.errstate(all="ignore"):
                one, other = assembler.unrounded(first, rows), assembler.unrounded(second, rows)
                if one[1] == other[1] and np.array_equal(one[0], other[0]):
                    continue
                values = reader.codec.widen(*one), reader.codec.widen(*other)
            if one[1] == other[1] or not np.array_equal(*values):
                if not is_intact:
                    reader.confirm_intact()  # a flipped bit must not pass for a real difference
                    is_intact = True
                yield values


def are_equal(stored: Mapping[str, Tensor], first: View, second: View) -> bool:
    """Stops at the first difference, so telling two tensors apart reads almost nothing."""
    return first.shape == second.shape and not any(True for _ in _differing_chunks(stored, first, second))


def largest_difference(stored: Mapping[str, Tensor], first: View, second: View) -> tuple[float, float]:
    """For two views of one shape: the largest difference, and the largest magnitude near any. NaN stays NaN."""
    found = [(np.abs(one - other).max(), np.abs(one).max()) for one, other in _differing_chunks(stored, first, second)]
    difference, magnitude = np.max([(0.0, 0.0), *found], axis=0)
    return float(difference), float(magnitude)
