"""The kinds of source tensor. They are records that wrap one another, and `reading.Reader` gives their values.

Each has a `shape`, a `path` for messages, and a `dtype`, which is the one that `native` writes. Rows and columns are
those of `as_matrix`. No layout table knows which kind it has.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import msgspec

from ckptflow.containers.dtypes import QUANTISED
from ckptflow.containers.stored import Stored


class _Wrapper(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    inner: Tensor

    @property
    def path(self) -> str:
        return self.inner.path

    @property
    def dtype(self) -> str:
        return self.inner.dtype


class Transposed(_Wrapper, frozen=True):
    """With the last two axes swapped."""

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, columns = self.inner.shape
        return (*leading, columns, rows)


class Reshaped(_Wrapper, frozen=True):
    """A vector, or a matrix of one row, cut into rows."""

    shape: tuple[int, ...]


class Selected(_Wrapper, frozen=True):
    """A matrix of the rows that nested loops visit, such as one expert's."""

    start: int
    loops: tuple[tuple[int, int], ...]  # the count and the step of each, outermost first

    @property
    def shape(self) -> tuple[int, ...]:
        return prod(count for count, _ in self.loops), self.inner.shape[-1]


class Part(msgspec.Struct, frozen=True, array_like=True):
    tensor: Tensor
    top: int = 0
    left: int = 0


class Joined(msgspec.Struct, frozen=True, tag=True):
    """Rectangles that cover a tensor, such as each rank's shard. A later one hides an earlier one."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @property
    def path(self) -> str:
        return self.parts[0].tensor.path

    @property
    def dtype(self) -> str:
        return self.parts[0].tensor.dtype


class Packed(msgspec.Struct, frozen=True, omit_defaults=True):
    """A matrix of small unsigned integers: each row of `words` is a stream of bits, lowest first."""

    words: Stored
    bits: int = 8
    transposed: bool = False  # each stream is a column of the matrix
    order: tuple[int, ...] = ()  # in each run of this length, the place in the stream of each integer


class Dequantised(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    """(levels[code] - zero) × scale + bias, with one zero, scale and bias for each tile."""

    scheme: str
    dtype: str
    shape: tuple[int, ...]
    codes: Packed
    levels: str | Stored  # the name of a number format, or a table
    scales: Tensor | float = 1.0
    tile: tuple[int, int] = (1, 1)
    zeros: Packed | None = None  # codes too
    zero_offset: int = 0  # added to each stored zero
    biases: Stored | float | None = None
    groups: Stored | None = None  # the tile of each column, where tiles are not runs of columns

    @property
    def path(self) -> str:
        return self.codes.words.path


class Update(msgspec.Struct, frozen=True, omit_defaults=True):
    """scale × left @ right, added to the rows from `top` on. Without `right`, `left` itself is added."""

    left: Stored
    right: Stored | None
    scale: float
    top: int = 0


class Merged(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    """With an adapter's low-rank updates added in float32."""

    inner: Tensor
    dtype: str
    updates: tuple[Update, ...] = ()
    magnitudes: Stored | None = None  # DoRA: the length that each row is then given

    @property
    def path(self) -> str:
        return self.updates[0].left.path if self.updates else self.inner.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape


Tensor = Stored | Transposed | Reshaped | Selected | Joined | Dequantised | Merged


def read_as(tensor: Tensor) -> str:
    """The dtype whose bits the reader gives. Computed values are float32, so that they are rounded only once."""
    match tensor:
        case Stored():
            return "float32" if tensor.dtype in QUANTISED else tensor.dtype
        case Dequantised() | Merged():
            return "float32"
        case Joined():
            dtypes = {read_as(part.tensor) for part in tensor.parts}
            return dtypes.pop() if len(dtypes) == 1 else "float32"
    return read_as(tensor.inner)


def is_column_major(tensor: Tensor) -> bool:
    """Whether reading it by rows is a transposing copy, which passes over the whole tensor for each chunk."""
    match tensor:
        case Stored():
            return len(tensor.shape) > 1 and tensor.strides[-2] < tensor.strides[-1]
        case Dequantised():
            return is_column_major(tensor.codes.words) != tensor.codes.transposed
        case Joined():
            return is_column_major(tensor.parts[0].tensor)
        case Transposed():
            return not is_column_major(tensor.inner)
    return is_column_major(tensor.inner)


def quantisation_of(tensor: Tensor) -> str | None:
    """The scheme on whose grid every value lies, such as `mxfp4`."""
    match tensor:
        case Stored():
            return tensor.dtype if tensor.dtype in QUANTISED else None
        case Dequantised():
            return tensor.scheme
        case Transposed() | Reshaped() | Selected():
            return quantisation_of(tensor.inner)
    return None


def stored_parts(record: object) -> Iterator[Stored]:
    """Every stored tensor that a tensor's values depend on."""
    if isinstance(record, Stored):
        yield record
    elif isinstance(record, msgspec.Struct | tuple):
        for field in record if isinstance(record, tuple) else msgspec.structs.astuple(record):
            yield from stored_parts(field)
