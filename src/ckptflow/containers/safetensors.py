"""safetensors: a length, a JSON header, then tensors back to back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.dtypes import DTYPES, byte_size
from ckptflow.containers.stored import (
    MAX_TENSORS,
    Size,
    Sizes,
    Stored,
    check_limit,
    check_name,
    check_shape,
    check_spans,
    damaged,
    row_major,
    truncated,
)
from ckptflow.containers.writer import Entry, Writer
from ckptflow.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
_DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


class _Record(msgspec.Struct):
    dtype: str
    shape: Sizes
    data_offsets: tuple[Size, Size]


class _Labels(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(default={}, name="__metadata__")


def _header_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        check_limit(path, "the safetensors header's length", length, MAX_HEADER_BYTES)
        header = file.read(length)
    if len(header) < length:
        raise truncated(path, 8 + length)
    return header


def _read_header(path: Path) -> tuple[int, dict[str, _Record]]:
    header = _header_bytes(path)
    check_limit(path, "the tensor count", header.count(b":") // 4, MAX_TENSORS)  # before parsing costs memory
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_Record).decode
        return 8 + len(header), {name: decode(raw) for name, raw in fields.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, f"its safetensors header is invalid ({error})") from error


def read_tensors(path: Path) -> dict[str, Stored]:
    data, records = _read_header(path)
    tensors, spans, location = {}, [(0, data, "the header")], str(path)
    for name, record in records.items():
        check_name(path, name)
        if record.dtype not in _DTYPE_NAMES:
            raise InputError(f"{path}: {name} has the unknown dtype {record.dtype!r}; convert the unquantised model")
        check_shape(path, name, record.shape)
        dtype, (start, end) = _DTYPE_NAMES[record.dtype], record.data_offsets
        if end - start != byte_size(dtype, record.shape):
            raise damaged(path, f"{name} is {dtype} {list(record.shape)}, but its offsets span {end - start:,} bytes")
        tensors[name] = Stored(location, data + start, dtype, record.shape, row_major(record.shape))
        spans.append((data + start, data + end, name))
    check_spans(path, spans)
    return tensors


def writer_of(path: Path) -> str | None:
    """The framework that the header names, such as `pt` or `mlx`. None for a file that is no sound safetensors."""
    try:
        return msgspec.json.decode(_header_bytes(path), type=_Labels).metadata.get("format")
    except (InputError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class SafetensorsWriter(Writer):
    def start(self, entries: Sequence[Entry], metadata: dict[str, Any]) -> None:
        fields: dict[str, object] = {"__metadata__": {"format": "pt"} | metadata}
        offset = 0
        for entry in entries:
            fields[entry.name] = _Record(
                str(DTYPES[entry.dtype].safetensors), entry.shape, (offset, offset + entry.size)
            )
            offset += entry.size
        header = msgspec.json.encode(fields)
        header += b" " * (-len(header) % 8)
        self.write(len(header).to_bytes(8, "little") + header)
