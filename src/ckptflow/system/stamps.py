"""What the file system says of a file, by which we notice that it was changed or replaced without reading it."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ckptflow.errors import InputError, some


class Stamp(msgspec.Struct, frozen=True):
    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int  # unlike mtime, cannot be set back


def stamp_of(file: Path | int) -> Stamp:
    """Of a path, or of an open descriptor."""
    status = os.stat(file)  # noqa: PTH116 - Path.stat takes no descriptor
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


class Watch:
    """Vouches that everything read from these paths, between its creation and `confirm`, was the same bytes."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: stamp_of(path) for path in paths}

    def confirm(self) -> None:
        if changed := [path for path, stamp in self._stamps.items() if not path.exists() or stamp_of(path) != stamp]:
            raise InputError(f"{some(changed)}: changed while it was being read; run again once it is fully written")
