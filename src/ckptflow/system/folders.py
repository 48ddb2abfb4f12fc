"""Flushing, swapping and removing folders, on the file systems that clusters and containers have."""

import ctypes
import os
import re
import shutil
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step where the system and the file system can, which NFS cannot."""
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*names, _RENAME_SWAP) == 0


def files_under(folder: Path) -> list[Path]:
    """Links count as files, and are not followed."""
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def is_deleted_but_open(path: Path) -> bool:
    """NFS and FUSE rename a file that is deleted while open, and remove it once it is closed."""
    return re.fullmatch(r"\.(nfs|fuse_hidden)[0-9a-f]+", path.name) is not None


def remove_tree(folder: Path) -> None:
    """Each file is moved out and then deleted, so that one that is still open cannot keep the folder alive on NFS."""
    doomed = folder.with_name(f"{folder.name}.deleted")
    doomed.unlink(missing_ok=True)
    if not folder.exists():
        return
    lingering = False
    for path in files_under(folder):
        if is_deleted_but_open(path):
            lingering = True  # NFS lets nobody move or delete it
        else:
            path.rename(doomed).unlink()
    shutil.rmtree(folder, ignore_errors=lingering)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def can_create(path: Path) -> bool:
    """Whether this process may write in the folder `path`, after making it if need be."""
    existing = nearest_existing(path.absolute())
    return os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()
