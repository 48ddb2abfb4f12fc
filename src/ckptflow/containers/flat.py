"""llm.c's flat file: 256 little-endian int32, then unnamed tensors back to back."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptflow.containers.dtypes import byte_size
from ckptflow.containers.stored import Stored, check_spans, row_major, truncated
from ckptflow.containers.writer import Entry, Writer

_HEADER = struct.Struct("<256i")


def read_header(path: Path) -> tuple[int, ...]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise truncated(path, _HEADER.size)
    return _HEADER.unpack(header)


def place_tensors(path: Path, dtype: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Stored]:
    """Lay `shapes` out in order; they must fill the file exactly."""
    tensors, offset = {}, _HEADER.size
    for name, shape in shapes.items():
        tensors[name] = Stored(str(path), offset, dtype, shape, row_major(shape))
        offset += byte_size(dtype, shape)
    check_spans(path, [(0, offset, "the tensors")])
    return tensors


class FlatWriter(Writer):
    def start(self, entries: Sequence[Entry], metadata: dict[str, Any]) -> None:
        fields = metadata["header"]
        self.write(_HEADER.pack(*fields, *[0] * (256 - len(fields))))
