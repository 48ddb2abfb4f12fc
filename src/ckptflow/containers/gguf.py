"""GGUF: typed key-values, tensor records, then aligned data.

The reader and the writer are ours because the `gguf` package's take seconds over a vocabulary, and it sets no limits.
"""

import io
import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ckptflow.containers.dtypes import DTYPES, byte_size
from ckptflow.containers.stored import (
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

MAX_HEADER_BYTES = 32 << 20
MAX_RECORDS = 20_000  # of keys, and of tensors
MAX_ITEMS = 3_000_000  # in all arrays together; a string costs more, and counts twice
_ALIGNMENT = 32
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_DTYPE_NAMES = {dtype.ggml: name for name, dtype in DTYPES.items()}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_KINDS = {str: _STRING, bytes: _STRING, bool: 7, int: 5, float: 6}
_SPLIT_KINDS = {"split.no": 2, "split.count": 2, "split.tensors.count": 5}  # llama.cpp takes no other types for these


def part_names(stem: str, count: int) -> list[str]:
    """llama.cpp finds the other parts of a split file by these names."""
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def split_names(name: str) -> list[str]:
    """All the parts of the split file that `name` belongs to; itself alone if it is named like no part."""
    match = _PART.fullmatch(name)
    names = part_names(match[1], int(match[2])) if match else []
    return names if name in names else [name]


class _Cursor:
    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path, self.file, self.items = path, file, 0
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > MAX_HEADER_BYTES:  # tested inline: this runs twice for each token
            check_limit(self.path, "the GGUF header's length", self.position, MAX_HEADER_BYTES)
        data = self.file.read(size)
        if len(data) < size:
            raise truncated(self.path, self.position)
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def array(self) -> list[Any]:
        kind, count = self.integer(4), self.integer(8)
        self.items += 2 * count if kind == _STRING else count
        check_limit(self.path, "the number of array items", self.items, MAX_ITEMS)
        return self.values(kind, count)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            take, length = self.take, int.from_bytes
            return [take(length(take(8), "little")).decode() for _ in range(count)]
        if kind not in _NUMBERS:
            raise damaged(self.path, f"unknown GGUF value type {kind}")
        code = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(code, self.take(struct.calcsize(code))))

    def value(self, kind: int) -> Any:
        return self.array() if kind == _ARRAY else self.values(kind, 1)[0]

    def tensor(self) -> tuple[str, tuple[int, ...], str, int]:
        name, rank = self.value(_STRING), self.integer(4)
        check_name(self.path, name)
        check_limit(self.path, f"the rank of {name}", rank, 4)
        shape = tuple(reversed([self.integer(8) for _ in range(rank)]))
        kind, offset = self.integer(4), self.integer(8)
        if kind not in _DTYPE_NAMES:
            from gguf import GGMLQuantizationType

            label = next((known.name for known in GGMLQuantizationType if known == kind), f"unknown type {kind}")
            raise InputError(
                f"{self.path}: {name} is {label}, which the gguf package cannot decode; convert the unquantised model"
            )
        if not shape or shape[-1] % DTYPES[_DTYPE_NAMES[kind]].block:
            raise damaged(self.path, f"{name} has the impossible shape {list(shape)}")
        check_shape(self.path, name, shape)
        return name, shape, _DTYPE_NAMES[kind], offset


@lru_cache(maxsize=2)
def _parse(path: Path, *_identity: int) -> tuple[dict[str, Any], dict[str, Stored]]:
    with path.open("rb") as file:
        cursor = _Cursor(path, file)
        if cursor.take(4) != b"GGUF" or cursor.integer(4) not in (2, 3):
            raise InputError(f"{path}: not a little-endian GGUF file of version 2 or 3; convert the original model")
        tensor_count, key_count = cursor.integer(8), cursor.integer(8)
        check_limit(path, "the tensor count", tensor_count, MAX_RECORDS)
        check_limit(path, "the key count", key_count, MAX_RECORDS)
        try:
            metadata = {cursor.value(_STRING): cursor.value(cursor.integer(4)) for _ in range(key_count)}
            records = [cursor.tensor() for _ in range(tensor_count)]
        except UnicodeDecodeError as error:
            raise damaged(path, "its GGUF header holds text that is not UTF-8") from error
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() > 1:
        raise damaged(path, "general.alignment is not a power of two")
    data = cursor.position + -cursor.position % alignment
    tensors = {name: Stored(str(path), data + at, dtype, shape, row_major(shape)) for name, shape, dtype, at in records}
    if len(metadata) < key_count or len(tensors) < tensor_count or any(at % alignment for *_, at in records):
        raise damaged(path, "a key or tensor is listed twice, or a tensor is not aligned")
    spans = [(t.offset, t.offset + byte_size(t.dtype, t.shape), name) for name, t in tensors.items()]
    # As in llama.cpp, only padding may lie between tensors: a gap is the one sign of a damaged type or shape.
    check_spans(path, [(0, cursor.position, "the header"), *spans], slack=alignment - 1)
    return metadata, tensors


def _parse_once(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    status = path.stat()
    return _parse(path, status.st_ino, status.st_size, status.st_ctime_ns)


def read_metadata(path: Path) -> dict[str, Any]:
    return dict(_parse_once(path)[0])


def read_tensors(path: Path) -> dict[str, Stored]:
    return dict(_parse_once(path)[1])


def _packed(kind: int, values: Sequence[Any]) -> bytes:
    if kind != _STRING:
        return struct.pack(f"<{len(values)}{_NUMBERS[kind]}", *values)
    texts = [value.encode() if isinstance(value, str) else value for value in values]
    return b"".join([len(text).to_bytes(8, "little") + text for text in texts])


def _key_value(key: str, value: Any) -> bytes:
    name = _packed(_STRING, [key])
    if isinstance(value, list | tuple):
        kinds = {_KINDS[element] for element in set(map(type, value))}
        kind = _KINDS[float] if _KINDS[float] in kinds else min(kinds, default=_KINDS[int])
        return name + struct.pack("<IIQ", _ARRAY, kind, len(value)) + _packed(kind, value)
    kind = _KINDS[type(value)]
    if type(value) is int and value >= 0:  # llama.cpp insists on unsigned counts
        kind = _SPLIT_KINDS.get(key, _UINT32 if value < 2**32 else _UINT64)
    return name + struct.pack("<I", kind) + _packed(kind, [value])


class GgufWriter(Writer):
    def start(self, entries: Sequence[Entry], metadata: dict[str, Any]) -> None:
        keys = sorted(metadata, key=lambda key: (key != "general.architecture", key))
        header = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(keys))]
        header += (_key_value(key, metadata[key]) for key in keys)
        offset = 0
        for name, dtype, shape in entries:
            record = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], DTYPES[dtype].ggml, offset)
            header += _packed(_STRING, [name]), record
            offset += (size := byte_size(dtype, shape)) + -size % _ALIGNMENT
        self.write(b"".join(header))
        self.end()

    def end(self) -> None:
        self.write(bytes(-self.position % _ALIGNMENT))
