"""A new file, digested as it is written and on disk when it is closed."""

import os
from pathlib import Path
from typing import Self

from ckptflow.containers.writer import Bytes
from ckptflow.digests import FileIdentity, new_digest

_WRITEBACK_BYTES = 32 << 20


class OutputFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._file, self._digest = path.open("xb"), new_digest()
        self._size = self._handed_over = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._file:
            if not error:
                self._file.flush()
                os.fsync(self._file.fileno())

    def write(self, data: Bytes) -> None:
        self._digest.update(data)
        self._size += self._file.write(data)
        if self._size - self._handed_over >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Starts the disk on these pages now, so that the final flush finds little left to do.
            os.posix_fadvise(self._file.fileno(), self._handed_over, 0, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._size

    @property
    def identity(self) -> FileIdentity:
        return FileIdentity(self._size, self._digest.hexdigest())
