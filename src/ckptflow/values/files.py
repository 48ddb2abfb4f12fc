"""The files that a reader takes bytes from. Few are open at once, however many shards a model has."""

import mmap
import os
import weakref
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ckptflow.containers.stored import Stored, truncated
from ckptflow.errors import InputError
from ckptflow.system.stamps import stamp_of
from ckptflow.values.checksums import Checksums

MAX_OPEN_FILES = 16


class _OpenFile:
    """Closed when the last thread lets go of it."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class Files:
    """Safe to share between threads."""

    def __init__(self, tensors: Iterable[Stored]) -> None:
        members = {(tensor.path, tensor.member) for tensor in tensors}
        self._members = [(path, member) for path, member in members if member]
        self._stamps = {path: stamp_of(Path(path)) for path in {path for path, _ in members}}
        self._checksums = Checksums()
        self._open = lru_cache(MAX_OPEN_FILES)(self._open_unchanged)

    def close(self) -> None:
        self._open.cache_clear()

    def _confirm_unchanged(self, path: str, file: Path | int) -> None:
        if stamp_of(file) != self._stamps[path]:
            raise InputError(f"{path}: changed while it was being read; run again once it is complete")

    def _open_unchanged(self, path: str) -> _OpenFile:
        file = _OpenFile(path)
        self._confirm_unchanged(path, file.descriptor)
        return file

    def confirm_intact(self) -> None:
        for path in self._stamps:
            self._confirm_unchanged(path, Path(path))
        for path, member in sorted(self._members, key=lambda pair: pair[0]):
            file = self._open(path)
            self._checksums.confirm(path, member, file.descriptor)

    def read_into(self, data: memoryview, stored: Stored, start: int) -> None:
        file = self._open(stored.path)
        if os.preadv(file.descriptor, [data], start) < len(data):
            raise truncated(Path(stored.path), start + len(data))
        self._checksums.note(stored, start, data)

    def mapped(self, stored: Stored, start: int, size: int) -> memoryview:
        file, lead = self._open(stored.path), start % mmap.ALLOCATIONGRANULARITY
        return memoryview(mmap.mmap(file.descriptor, lead + size, access=mmap.ACCESS_READ, offset=start - lead))[lead:]
