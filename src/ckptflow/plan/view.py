"""A tensor described as pieces of stored tensors. Ops rewrite the pieces, so inverse ops leave no trace."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from ckptflow.containers.stored import as_matrix
from ckptflow.plan.walk import Walk, compose, span

Shape = tuple[int, ...]


class Piece(msgspec.Struct, frozen=True, omit_defaults=True):
    """A rectangle of a view: these rows and columns of a stored tensor, or of its transpose."""

    tensor: str
    rows: Walk
    columns: Walk
    top: int = 0
    left: int = 0
    transposed: bool = False
    scale: float = 1.0


class View(msgspec.Struct, frozen=True, omit_defaults=True):
    """What no piece covers is zero."""

    shape: Shape
    pieces: tuple[Piece, ...] = ()
    constant: tuple[float, ...] = ()  # the values of a tensor that is derived from the config


def whole(tensor: str, shape: Shape) -> View:
    rows, columns = as_matrix(shape)
    return View(shape, (Piece(tensor, span(0, rows), span(0, columns)),))


def _continued(above: Piece, below: Piece) -> Piece | None:
    """The two as one piece, if `below` goes on where `above` ends."""
    rows, length = above.rows, above.rows.length
    if rows.is_span and below == replace(
        above, top=above.top + length, rows=span(rows.start + length, below.rows.length)
    ):
        return replace(above, rows=span(rows.start, length + below.rows.length))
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
    pieces = (replace(p, top=top, rows=rows) for p in view.pieces for top, rows in compose(p.rows, p.top, order))
    return View((order.length, *view.shape[1:]), _joined(pieces))


def stack(views: Sequence[View]) -> View:
    pieces: list[Piece] = []
    top = 0
    for view in views:
        pieces += (replace(piece, top=top + piece.top) for piece in view.pieces)
        top += view.shape[0]
    return View((top, *views[0].shape[1:]), _joined(pieces))


def transpose(view: View) -> View:
    if len(view.shape) == 1:
        return view
    pieces = (Piece(p.tensor, p.columns, p.rows, p.left, p.top, not p.transposed, p.scale) for p in view.pieces)
    return View(view.shape[::-1], tuple(pieces))


def scale(view: View, factor: float) -> View:
    return View(view.shape, tuple(replace(piece, scale=piece.scale * factor) for piece in view.pieces))
