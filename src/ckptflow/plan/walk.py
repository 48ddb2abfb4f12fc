"""Orders of rows, as nested strides. Every layout's permutation is a few integers in this form."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import prod

import msgspec


class Walk(msgspec.Struct, frozen=True, array_like=True):
    start: int
    axes: tuple[tuple[int, int], ...]  # (count, step), outermost first

    @property
    def length(self) -> int:
        return prod(count for count, _ in self.axes)

    @property
    def is_span(self) -> bool:
        return len(self.axes) == 1 and self.axes[0][1] == 1

    def indices(self) -> list[int]:
        found = [self.start]
        for count, step in self.axes:
            found = [index + n * step for index in found for n in range(count)]
        return found


def span(start: int, length: int) -> Walk:
    return Walk(start, ((length, 1),))


def _leading_walk(indices: Sequence[int], at: int) -> Walk:
    axes: list[tuple[int, int]] = []
    block = 1
    while at + block < len(indices):
        step, count, first = indices[at + block] - indices[at], 1, indices[at : at + block]
        while indices[at + count * block : at + (count + 1) * block] == [index + count * step for index in first]:
            count += 1
        if count == 1:
            break
        axes.insert(0, (count, step))
        block *= count
    return Walk(indices[at], tuple(axes) or ((1, 1),))


@lru_cache(maxsize=1024)  # every layer asks the same
def compose(walk: Walk, at: int, order: Walk, step: int = 1) -> tuple[tuple[int, Walk], ...]:
    """An axis holds `walk` from position `at`, `step` apart. Where does that land if the axis is taken in `order`?"""
    stop = at + walk.length * step
    if walk.is_span and order.is_span and step == 1:
        first, last = max(at, order.start), min(stop, order.start + order.length)
        return ((first - order.start, span(walk.start + first - at, last - first)),) if first < last else ()
    held, position, landed = walk.indices(), 0, []
    for inside, run in groupby(order.indices(), range(at, stop, step).__contains__):
        wanted = list(run)
        sources = [held[(index - at) // step] for index in wanted] if inside else []
        done = 0
        while done < len(sources):
            landed.append((position + done, found := _leading_walk(sources, done)))
            done += found.length
        position += len(wanted)
    return tuple(landed)
