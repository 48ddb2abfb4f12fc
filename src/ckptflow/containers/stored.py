"""Where a tensor lies in a file, and the checks that every container makes of that."""

from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path

import msgspec

from ckptflow.errors import InputError

MAX_TENSORS = 500_000
MAX_HEADER_BYTES = 64 << 20
MAX_RANK = 8


class Member(msgspec.Struct, frozen=True):
    """A zip member, whose checksum is tested as it is read."""

    name: str
    start: int
    size: int
    crc: int


class Stored(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    offset: int  # of the first value, in bytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in values
    member: Member | None = None


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many values lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def check_limit(path: Path, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"{path}: {what} is {count:,}, past the limit of {limit:,}; the file is probably damaged")


def truncated(path: Path, expected: int) -> InputError:
    return InputError(
        f"{path}: truncated: expected at least {expected:,} bytes, found {path.stat().st_size:,}; "
        "download or copy it again"
    )


def check_spans(path: Path, spans: Iterable[tuple[int, int, str]], *, exact: bool = False) -> None:
    """Spans (start, end, name) must not overlap or pass the file's end; if `exact`, they must also fill it."""
    ordered = sorted(spans)
    end, previous = ordered[0][0] if ordered else 0, ""
    for start, stop, name in ordered:
        if start < end:
            raise InputError(f"{path}: the bytes of {previous} and {name} overlap; the file is damaged")
        if exact and start > end:
            raise InputError(f"{path}: there is a gap between {previous} and {name}; the file is damaged")
        end, previous = stop, name
    size = path.stat().st_size
    if end > size:
        raise truncated(path, end)
    if exact and end < size:
        raise InputError(f"{path}: too long: expected {end:,} bytes, found {size:,}; the file is damaged")
