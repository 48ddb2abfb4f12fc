"""A tensor described as pieces of stored tensors. Ops rewrite the pieces, so inverse ops leave no trace.

Ops take vectors and matrices. A tensor of more axes is a matrix that is reshaped last, or first when it is read.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from ckptflow.containers.stored import as_matrix
from ckptflow.plan.walk import Walk, compose, span

Shape = tuple[int, ...]
Function = Literal["-exp(x)", "log(-x)"]  # each undoes the other


class Piece(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A rectangle of a view: these rows and columns of a stored tensor, or of its transpose.

    Its values are `function(x) * scale + shift`.
    """

    tensor: str
    rows: Walk
    columns: Walk
    top: int = 0
    left: int = 0
    transposed: bool = False
    scale: float = 1.0
    shift: float = 0.0
    function: Function | None = None
    steps: tuple[int, int] = (1, 1)  # how far apart its rows and its columns lie in the view

    @property
    def is_mapped(self) -> bool:
        """Whether its values are other than the stored ones times a factor."""
        return bool(self.shift or self.function)


class View(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What no piece covers is zero."""

    shape: Shape
    pieces: tuple[Piece, ...] = ()
    constant: tuple[float, ...] = ()  # the values of a tensor that is derived from the config
    mean_of_first: int = 0  # if set, each row after that many is their mean


def whole(tensor: str, shape: Shape) -> View:
    rows, columns = as_matrix(shape)
    return View(shape, (Piece(tensor, span(0, rows), span(0, columns)),))


def _pieces(view: View) -> tuple[Piece, ...]:
    assert len(view.shape) in (1, 2), f"ops take vectors and matrices, not {view.shape}"
    assert not view.constant and not view.mean_of_first, "ops take only views that are made of pieces"
    return view.pieces


def _continued(above: Piece, below: Piece) -> Piece | None:
    """The two as one piece, if `below` goes on where `above` ends."""
    if above.tensor != below.tensor or not above.rows.is_span or above.steps[0] != 1:
        return None
    start, length = above.rows.start, above.rows.length
    if below == replace(above, top=above.top + length, rows=span(start + length, below.rows.length)):
        return replace(above, rows=span(start, length + below.rows.length))
    return None


def _joined(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """So that a tensor which is split and put together again is copied in one run."""
    joined: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (piece.left, piece.top)):
        if joined and (both := _continued(joined[-1], piece)):
            joined[-1] = both
        else:
            joined.append(piece)
    return tuple(joined)


def take_rows(view: View, order: Walk) -> View:
    """Rows past the end come out as zeros."""
    pieces = (
        replace(piece, top=top, rows=rows, steps=(1, piece.steps[1]))
        for piece in _pieces(view)
        for top, rows in compose(piece.rows, piece.top, order, piece.steps[0])
    )
    return View((order.length, *view.shape[1:]), _joined(pieces))


def stack(views: Sequence[View]) -> View:
    pieces: list[Piece] = []
    top = 0
    for view in views:
        assert view.shape[1:] == views[0].shape[1:], "only rows of one length can be stacked"
        pieces += (replace(piece, top=top + piece.top) for piece in _pieces(view))
        top += view.shape[0]
    return View((top, *views[0].shape[1:]), _joined(pieces))


def alternate(views: Sequence[View]) -> View:
    """One row of each view in turn, without a piece for every row."""
    count = len(views)
    pieces = (
        replace(piece, top=piece.top * count + turn, steps=(piece.steps[0] * count, piece.steps[1]))
        for turn, view in enumerate(views)
        for piece in _pieces(view)
    )
    return View((views[0].shape[0] * count, *views[0].shape[1:]), tuple(pieces))


def _flipped(view: View) -> tuple[Piece, ...]:
    return tuple(
        replace(
            piece,
            rows=piece.columns,
            columns=piece.rows,
            top=piece.left,
            left=piece.top,
            transposed=not piece.transposed,
            steps=(piece.steps[1], piece.steps[0]),
        )
        for piece in _pieces(view)
    )


def transpose(view: View) -> View:
    return view if len(view.shape) == 1 else View(view.shape[::-1], _flipped(view))


def reshape(view: View, shape: Shape) -> View:
    """To a shape with the same rows."""
    assert as_matrix(shape) == as_matrix(view.shape), f"{view.shape} and {shape} have other rows"
    return replace(view, shape=shape)


def batch(views: Sequence[View]) -> View:
    """Views of one shape along a new first axis."""
    shape = views[0].shape
    matrices = views if len(shape) == 2 else [View((1, *shape), _flipped(view)) for view in views]
    return reshape(stack(matrices), (len(views), *shape))


def unbatch(view: View) -> list[View]:
    """The inverse of `batch`."""
    count, *shape = view.shape
    matrix, rows = reshape(view, as_matrix(view.shape)), shape[0] if len(shape) == 2 else 1
    parts = [take_rows(matrix, span(n * rows, rows)) for n in range(count)]
    return parts if len(shape) == 2 else [View(tuple(shape), _flipped(part)) for part in parts]


def scale(view: View, factor: float) -> View:
    pieces = (replace(piece, scale=piece.scale * factor, shift=piece.shift * factor) for piece in _pieces(view))
    return View(view.shape, tuple(pieces))


def shift(view: View, amount: float) -> View:
    return View(view.shape, tuple(replace(piece, shift=piece.shift + amount) for piece in _pieces(view)))


def mapped(view: View, function: Function) -> View:
    assert all(piece.scale == 1 and not piece.shift and piece.function != function for piece in view.pieces)
    pieces = (replace(piece, function=None if piece.function else function) for piece in _pieces(view))
    return View(view.shape, tuple(pieces))
