"""torch's zip file: `data.pkl`, and one uncompressed member for each storage."""

import io
import struct
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ckptflow.containers.inert_pickle import MAX_PICKLE_BYTES
from ckptflow.containers.stored import Member, Stored, check_limit, check_spans, damaged, truncated
from ckptflow.containers.torch_pickle import TorchFile, Unpickler, dump_state_dict
from ckptflow.containers.writer import Bytes, Entry, Writer
from ckptflow.errors import InputError

if TYPE_CHECKING:
    from zipfile import ZipFile

MAX_DIRECTORY_BYTES = 2 << 20

_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_ZIP64, _HAS_DESCRIPTOR, _FIRST_DATE, _SEE_EXTRA = 45, 0x8, 0x21, 0xFFFFFFFF
_ALIGNMENT = 64


class _BoundedReads(io.FileIO):
    """zipfile reads its whole directory in one call, however long a damaged file says it is."""

    end: int | None = None  # of a zip that lies within a longer file; zipfile itself allows for what comes before

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END and self.end is not None:
            offset, whence = self.end + offset, io.SEEK_SET
        return super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        if self.end is not None and (size is None or size < 0):
            size = max(0, self.end - self.tell())
        check_limit(Path(self.name), "the zip directory's length", size or 0, MAX_DIRECTORY_BYTES)
        return super().read(size)


def _payload_start(file: BinaryIO, header_offset: int) -> int:
    file.seek(header_offset)
    signature, *_, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise ValueError(f"no member starts at byte {header_offset:,}")
    return int(header_offset + _LOCAL_HEADER.size + name_length + extra_length)


def _without_directory(path: Path) -> InputError:
    """The directory is at the end, but torch writes the pickle first, and that tells how much is missing."""
    with path.open("rb") as file, suppress(InputError, ValueError, struct.error):
        file.seek(start := _payload_start(file, 0))
        unpickler = Unpickler(path, file.read(MAX_PICKLE_BYTES))
        unpickler.read()
        expected = start + unpickler.stream.tell() + sum(storage.size for storage in unpickler.storages.values())
        if expected > path.stat().st_size:
            return truncated(path, expected)
    return InputError(
        f"{path}: truncated or damaged: its {path.stat().st_size:,} bytes do not end in a zip directory; "
        "download or copy it again"
    )


def _read_archive(path: Path, file: BinaryIO, archive: "ZipFile") -> TorchFile:
    from zlib import crc32

    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def member(name: str) -> Member:
        if not (info := members.get(name)):
            raise InputError(f"{path}: the zip has no member {name}; unpack it if it is an archive, or fetch it again")
        if info.compress_type:
            raise InputError(f"{path}: {name} is compressed, which torch.save never does; load it and save it again")
        return Member(name, _payload_start(file, info.header_offset), info.file_size, info.CRC)

    def content(name: str) -> bytes:
        found = member(name)
        check_limit(path, f"the length of {name}", found.size, MAX_PICKLE_BYTES)
        file.seek(found.start)
        data = file.read(found.size)
        if found.crc and crc32(data) != found.crc:
            raise damaged_member(path, found)
        return data

    if "byteorder" in members and content("byteorder") != b"little":
        raise InputError(f"{path}: saved on a big-endian machine; load it with torch and save it again")
    unpickler = Unpickler(path, content("data.pkl"))
    root = unpickler.read()
    found = {key: member(f"data/{key}") for key in unpickler.storages}
    for key, storage in unpickler.storages.items():
        if found[key].size < storage.size:
            raise damaged(path, f"data/{key} is truncated: expected {storage.size:,} bytes, found {found[key].size:,}")
    check_spans(path, [(m.start, m.start + m.size, m.name) for m in found.values()], slack=inf)
    # torch writes a CRC of 0 when told not to compute one.
    return TorchFile(path, root, {key: (m.start, m if m.crc else None) for key, m in found.items()})


def damaged_member(path: object, member: Member) -> InputError:
    return damaged(path, f"the CRC of zip member {member.name} differs")


def read_tensors(path: Path) -> dict[str, Stored]:
    return read_file(path).weights()


def read_file(path: Path, end: int | None = None) -> TorchFile:
    """The zip that ends at byte `end`, or where the file does."""
    import zipfile

    with _BoundedReads(path) as directory, path.open("rb") as file:
        directory.end = end
        try:
            if end is None and not zipfile.is_zipfile(directory):
                raise _without_directory(path)
            return _read_archive(path, file, zipfile.ZipFile(directory))
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
            raise damaged(path, f"the zip is invalid ({error})") from error


class TorchZipWriter(Writer):
    """Always zip64, with each CRC after its data. `zipfile` would spend most of a conversion in zlib's slow CRC."""

    def start(self, entries: Sequence[Entry], metadata: dict[str, Any]) -> None:
        from isal.isal_zlib import crc32

        self._crc32, self._directory = crc32, list[bytes]()
        self._keys = {entry.name: key for key, entry in enumerate(entries)}
        for name, data in {"data.pkl": dump_state_dict(entries), "byteorder": b"little", "version": b"3\n"}.items():
            self._open_member(name, len(data))
            self.write(data)
            self.end()

    def begin(self, entry: Entry) -> None:
        self._open_member(f"data/{self._keys[entry.name]}", entry.size)

    def _open_member(self, name: str, size: int) -> None:
        self._name, self._size, self._offset = f"archive/{name}".encode(), size, self.position
        extra = struct.pack("<2H2Q", 1, 16, 0, 0)
        padding = -(self.position + _LOCAL_HEADER.size + len(self._name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        fields = (_ZIP64, _HAS_DESCRIPTOR, 0, 0, _FIRST_DATE, 0, _SEE_EXTRA, _SEE_EXTRA, len(self._name), len(extra))
        super().write(_LOCAL_HEADER.pack(b"PK\x03\x04", *fields) + self._name + extra)
        self._crc = 0

    def write(self, data: Bytes) -> None:
        self._crc = self._crc32(data, self._crc)
        super().write(data)

    def end(self) -> None:
        super().write(struct.pack("<4sI2Q", b"PK\x07\x08", self._crc, self._size, self._size))
        extra = struct.pack("<2H3Q", 1, 24, self._size, self._size, self._offset)
        fields = (_ZIP64, _ZIP64, _HAS_DESCRIPTOR, 0, 0, _FIRST_DATE, self._crc, _SEE_EXTRA, _SEE_EXTRA)
        record = struct.pack("<4s6H3I5H2I", b"PK\x01\x02", *fields, len(self._name), len(extra), 0, 0, 0, 0, _SEE_EXTRA)
        self._directory.append(record + self._name + extra)

    def finish(self) -> None:
        directory, count, start = b"".join(self._directory), len(self._directory), self.position
        super().write(
            directory
            + struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(directory), start)
            + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + len(directory), 1)
            + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _SEE_EXTRA, _SEE_EXTRA, 0)
        )
