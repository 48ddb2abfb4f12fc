"""The values of a tensor with an adapter merged in."""

from typing import TYPE_CHECKING

import numpy as np

from ckptflow.containers.stored import as_matrix
from ckptflow.encodings.bits import Array
from ckptflow.values import kernels
from ckptflow.values.indices import WINDOW_BYTES, overlap
from ckptflow.values.tensors import Merged, read_as

if TYPE_CHECKING:
    from ckptflow.values.reading import Reader


def merge(reader: "Reader", tensor: Merged, rows: range, columns: range, out: Array) -> None:
    """The base plus its updates, before DoRA's rescaling."""
    if read_as(tensor.inner) == "float32":
        reader.copy(tensor.inner, rows, columns, out.view(np.uint32))
    else:
        out[...] = reader.floats(tensor.inner, rows, columns)
    for update in tensor.updates:
        height, rank = as_matrix(update.left.shape)
        if not (shared := overlap(rows, update.top, height)):
            continue
        place, own_rows = shared
        if update.right:
            left = reader.floats(update.left, own_rows, range(rank))
            kernels.add_product(left, reader.whole(update.right), columns.start, update.scale, out[place])
        else:
            out[place] += reader.floats(update.left, own_rows, columns) * np.float32(update.scale)


def row_factors(reader: "Reader", tensor: Merged) -> Array:
    """What gives each merged row the length that DoRA learnt for it."""
    assert tensor.magnitudes
    height, width = as_matrix(tensor.shape)
    lengths, step = np.empty(height, np.float32), max(1, WINDOW_BYTES // (4 * width))
    for top in range(0, height, step):
        rows = range(top, min(top + step, height))
        merge(reader, tensor, rows, range(width), values := np.empty((len(rows), width), np.float32))
        kernels.row_lengths(values, lengths[top:])
    factors: Array = reader.whole(tensor.magnitudes) / lengths[:, None]
    return factors
