"""The ops of a layout table. Each packs canonical tensors into a stored one, and unpacks them again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import prod

from msgspec.structs import replace

from ckptflow.plan.view import (
    Shape,
    View,
    alternate,
    batch,
    mapped,
    reshape,
    scale,
    shift,
    stack,
    take_rows,
    transpose,
    unbatch,
)
from ckptflow.plan.walk import Walk, span

Shapes = Mapping[str, Shape]


class Op(ABC):
    """Combines its parts: canonical tensors, by name, or further ops."""

    def __init__(self, *parts: "Part") -> None:
        self.parts = parts

    @abstractmethod
    def forward(self, *views: View) -> View: ...

    @abstractmethod
    def backward(self, view: View, *shapes: Shape) -> list[View]:
        """The inverse of `forward`, given the shapes that went in."""


Part = str | Op


def leaves(part: Part) -> list[str]:
    return [part] if isinstance(part, str) else [leaf for inner in part.parts for leaf in leaves(inner)]


def pack(part: Part, views: Mapping[str, View]) -> View:
    return views[part] if isinstance(part, str) else part.forward(*(pack(inner, views) for inner in part.parts))


def packed_shape(part: Part, shapes: Shapes) -> Shape:
    return pack(part, {leaf: View(shape) for leaf, shape in shapes.items()}).shape


def unpack(part: Part, view: View, shapes: Shapes) -> dict[str, View]:
    if isinstance(part, str):
        return {part: view}
    views = part.backward(view, *(packed_shape(inner, shapes) for inner in part.parts))
    pairs = zip(part.parts, views, strict=True)
    return {leaf: found for inner, its_view in pairs for leaf, found in unpack(inner, its_view, shapes).items()}


class Stack(Op):
    """The parts' rows, one part after another."""

    def forward(self, *views: View) -> View:
        return stack(views)

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        rows = [shape[0] for shape in shapes]
        return [take_rows(view, span(sum(rows[:n]), count)) for n, count in enumerate(rows)]


class Interleave(Op):
    """The parts' rows in `groups` groups, each with an equal share of every part."""

    def __init__(self, *parts: Part, groups: int) -> None:
        super().__init__(*parts)
        self.groups = groups

    def forward(self, *views: View) -> View:
        if all(view.shape[0] == self.groups for view in views):
            return alternate(views)
        shares = [(view, view.shape[0] // self.groups) for view in views]
        return stack([take_rows(view, span(n * rows, rows)) for n in range(self.groups) for view, rows in shares])

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        shares = [shape[0] // self.groups for shape in shapes]
        return [
            take_rows(view, Walk(sum(shares[:n]), ((self.groups, sum(shares)), (rows, 1))))
            for n, rows in enumerate(shares)
        ]


class Transpose(Op):
    def forward(self, *views: View) -> View:
        return transpose(views[0])

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [transpose(view)]


class TransposeHeads(Op):
    """Transposes each head's rows by themselves, and keeps the heads one below another."""

    def __init__(self, part: Part, heads: int) -> None:
        super().__init__(part)
        self.heads = heads

    def forward(self, *views: View) -> View:
        rows = views[0].shape[0] // self.heads
        return stack([transpose(take_rows(views[0], span(head * rows, rows))) for head in range(self.heads)])

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [self.forward(view)]


class DealHeads(Op):
    """From `groups` groups of `members` heads to the first head of every group, then the second, and so on."""

    def __init__(self, part: Part, groups: int, members: int) -> None:
        super().__init__(part)
        self.groups, self.members = groups, members

    @staticmethod
    def _dealt(view: View, groups: int, members: int) -> View:
        size = view.shape[0] // (groups * members)
        return take_rows(view, Walk(0, ((members, size), (groups, members * size), (size, 1))))

    def forward(self, *views: View) -> View:
        return self._dealt(views[0], self.groups, self.members)

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [self._dealt(view, self.members, self.groups)]


class Squeeze(Op):
    """A matrix of one row, as a vector."""

    def forward(self, *views: View) -> View:
        return unbatch(views[0])[0]

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [batch([view])]


class RopePairs(Op):
    """In each head, puts rows i and i + head_dim/2, which RoPE turns together, next to each other."""

    def __init__(self, part: Part, head_dim: int) -> None:
        super().__init__(part)
        self.head_dim, self.half = head_dim, head_dim // 2

    def _in_each_head(self, view: View, *axes: tuple[int, int]) -> View:
        return take_rows(view, Walk(0, ((view.shape[0] // self.head_dim, self.head_dim), *axes)))

    def forward(self, *views: View) -> View:
        return self._in_each_head(views[0], (self.half, 1), (2, self.half))

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [self._in_each_head(view, (2, 1), (self.half, 2))]


class RepeatHeads(Op):
    def __init__(self, part: Part, head_dim: int, times: int) -> None:
        super().__init__(part)
        self.head_dim, self.times = head_dim, times

    def forward(self, *views: View) -> View:
        size = self.head_dim
        return take_rows(views[0], Walk(0, ((views[0].shape[0] // size, size), (self.times, 0), (size, 1))))

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        size = self.head_dim
        return [take_rows(view, Walk(0, ((shapes[0][0] // size, size * self.times), (size, 1))))]


class PadRows(Op):
    """Zero rows, up to `rows` in all."""

    def __init__(self, part: Part, rows: int) -> None:
        super().__init__(part)
        self.rows = rows

    def forward(self, *views: View) -> View:
        return take_rows(views[0], span(0, self.rows))

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [take_rows(view, span(0, shapes[0][0]))]


class PadWithMean(PadRows):
    """Rows that are the mean of the real ones, up to `rows` in all."""

    def forward(self, *views: View) -> View:
        padded, real = super().forward(*views), views[0].shape[0]
        return replace(padded, mean_of_first=real) if real < self.rows else padded

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return super().backward(replace(view, mean_of_first=0), *shapes)


class Unflatten(Op):
    """Gives a matrix's rows these axes, of which one may be -1. Only the outermost op of a row can be this one."""

    def __init__(self, part: Part, *axes: int) -> None:
        super().__init__(part)
        self.axes = axes

    def forward(self, *views: View) -> View:
        rows, columns = views[0].shape
        return reshape(views[0], (*(rows // -prod(self.axes) if size < 0 else size for size in self.axes), columns))

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [reshape(view, shapes[0])]


class Shift(Op):
    def __init__(self, part: Part, amount: float) -> None:
        super().__init__(part)
        self.amount = amount

    def forward(self, *views: View) -> View:
        return shift(views[0], self.amount)

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [shift(view, -self.amount)]


class NegativeExp(Op):
    def forward(self, *views: View) -> View:
        return mapped(views[0], "-exp(x)")

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [mapped(view, "log(-x)")]


class Scale(Op):
    def __init__(self, part: Part, factor: float) -> None:
        super().__init__(part)
        self.factor = factor

    def forward(self, *views: View) -> View:
        return scale(views[0], self.factor)

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        return [scale(view, 1 / self.factor)]


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
