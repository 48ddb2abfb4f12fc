"""Where a tensor lies in a file, and the checks that every container makes of that."""

import os
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Annotated

import msgspec

from ckptflow.containers.dtypes import DTYPES, byte_size
from ckptflow.errors import InputError

MAX_TENSORS = 500_000  # in a model
MAX_NAME_LENGTH = 1000
MAX_RANK = 8
MAX_VALUES = 1 << 40  # in a tensor

Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_VALUES)]
Sizes = Annotated[tuple[Size, ...], msgspec.Meta(max_length=MAX_RANK)]
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_VALUES)]


class Member(msgspec.Struct, frozen=True):
    """A zip member, whose checksum is tested as it is read."""

    name: str
    start: int
    size: int
    crc: int


class Stored(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    path: str
    offset: int  # of the first value, in bytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in values
    member: Member | None = None

    def strided(self, shape: Sequence[int], strides: Sequence[int] | None = None, first: int = 0) -> "Stored":
        """Other values of the same storage, from its `first` value on; row-major unless `strides` are given."""
        offset = self.offset + first * DTYPES[self.dtype].size
        return Stored(self.path, offset, self.dtype, tuple(shape), tuple(strides or row_major(shape)), self.member)

    def rows(self, top: int, count: int) -> "Stored":
        return self.strided((count, *self.shape[1:]), self.strides, top * self.strides[0])

    def transposed(self) -> "Stored":
        return self.strided(self.shape[::-1], self.strides[::-1])

    @property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(size < 2 or found == expected for size, found, expected in steps)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([prod(shape[axis:]) for axis in range(1, len(shape) + 1)])


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """A vector is a column, so that a bias follows the rows of its weight."""
    return (prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (prod(shape), 1)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many values lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def damaged(path: object, cause: str) -> InputError:
    return InputError(f"{path}: damaged: {cause}; download or copy it again")


def check_limit(path: Path, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(
            f"{path}: {what} is {count:,}, past the limit of {limit:,}, so it is probably damaged; "
            "download or copy it again"
        )


def check_name(path: Path, name: str) -> None:
    check_limit(path, "the length of a tensor's name", len(name), MAX_NAME_LENGTH)
    if not name.isprintable():
        raise damaged(path, f"a tensor is named {name!a}")


def check_shape(path: Path, name: str, shape: Sequence[int]) -> None:
    """An empty or broadcast tensor takes no room, so the file's length does not bound its axes."""
    if (count := prod(filter(None, shape))) > MAX_VALUES:
        check_limit(path, f"the size of {name}", count, MAX_VALUES)


def truncated(path: Path, expected: int) -> InputError:
    return InputError(
        f"{path}: truncated: expected at least {expected:,} bytes, found {path.stat().st_size:,}; "
        "download or copy it again"
    )


def read_bytes(stored: Stored) -> bytes:
    """Of a small tensor that holds settings, not weights."""
    size = byte_size(stored.dtype, stored.shape)
    check_limit(Path(stored.path), "the length of a tensor of settings", size, 1 << 20)
    with Path(stored.path).open("rb", buffering=0) as file:
        return os.pread(file.fileno(), size, stored.offset)


def check_spans(path: Path, spans: Iterable[tuple[int, int, str]], slack: float = 0) -> None:
    """Spans (start, end, name) must not overlap or pass the file's end, nor leave a gap of over `slack` bytes."""
    ordered = sorted(spans)
    end, previous = ordered[0][0] if ordered else 0, ""
    for start, stop, name in ordered:
        if start < end:
            raise damaged(path, f"the bytes of {previous} and {name} overlap")
        if start - end > slack:
            raise damaged(path, f"there is a gap between {previous} and {name}")
        end, previous = stop, name
    size = path.stat().st_size
    if end > size:
        raise truncated(path, end)
    if size - end > slack:
        raise damaged(path, f"too long: expected {end:,} bytes, found {size:,}")
