"""The end of stage 5: put a finished folder in its place, whole or not at all."""

import ctypes
import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ckptflow.errors import InputError, ResourceError, own_errors, some
from ckptflow.records.checkpoint import Source
from ckptflow.records.digests import identify
from ckptflow.records.manifest import MANIFEST, read_manifest
from ckptflow.system.locks import exclusive

ASIDE = ".previous"  # marks the old result between the two renames of a swap that is not atomic
_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def _files(folder: Path) -> set[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {str(path.relative_to(folder)) for path in paths if not path.name.startswith((".DS_Store", f".{MANIFEST}."))}


def _as_written(folder: Path) -> set[str]:
    """The files that are still what the manifest says. It was written last, so only a later one needs reading."""
    try:
        files, written = read_manifest(folder).files, (folder / MANIFEST).stat().st_ctime_ns
    except (InputError, FileNotFoundError):
        return set()
    paths = {name: folder / name for name in files if (folder / name).is_file()}
    same = (name for name, path in paths.items() if path.stat().st_ctime_ns < written or identify(path) == files[name])
    return {MANIFEST, *same}


@own_errors()
def check_replaceable(folder: Path, source: Source, owned: Collection[str] = ()) -> None:
    """A folder may be replaced only if it holds nothing but what its manifest describes, or `owned` names."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir() or folder.is_symlink():
        raise InputError(f"{folder}: is a file or a link, not a folder of ours; move it away or choose another place")
    real = folder.resolve()
    for path in source.checkpoint.paths:
        if path.resolve().is_relative_to(real) or path.parent.resolve().is_relative_to(real):
            raise InputError(f"{folder}: holds the source ({path.name}), which is never overwritten; choose another")
    if (foreign := _files(folder) - set(owned)) and (foreign := foreign - _as_written(folder)):
        raise InputError(
            f"{folder}: holds files that ckptflow did not write, or that have changed since ({some(sorted(foreign))}); "
            "move them away or choose another folder"
        )


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step where the system and the file system can, which NFS cannot."""
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*names, _RENAME_SWAP) == 0


def share_a_mount(first: Path, second: Path) -> bool:
    """Whether a rename could go from one to the other. The system tells that before it looks for the file."""
    here, there = (
        next(p for p in (path, *path.parents) if p.is_dir()) / ".ckptflow-absent" for path in (first, second)
    )
    try:
        here.rename(there)
    except OSError as error:
        return error.errno != errno.EXDEV
    return True


def _aside(staged: Path) -> Path:
    return staged.with_name(staged.name + ASIDE)


@own_errors()
def discard(staged: Path, folder: Path) -> None:
    """Remove what an unfinished build left, and bring the previous result back if it was stopped in mid-swap."""
    if _aside(staged).exists() and not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        _aside(staged).rename(folder)
    for leftover in (staged, _aside(staged)):
        if leftover.exists():
            shutil.rmtree(leftover)


@own_errors()
def publish(staged: Path, folder: Path, source: Source, owned: Collection[str] = ()) -> None:
    check_replaceable(folder, source, owned)
    folder.parent.mkdir(parents=True, exist_ok=True)
    if folder.exists():
        shutil.copymode(folder, staged)  # it may be private on purpose
    _flush(staged)
    if not folder.exists():
        staged.rename(folder)
    elif not _exchange(staged, folder):
        folder.rename(_aside(staged))
        staged.rename(folder)
    _flush(folder.parent)
    discard(staged, folder)


@contextmanager
def staging_beside(folder: Path) -> Iterator[Path]:
    """A place on the same file system for one conversion at a time. What a killed one left there is cleared."""
    home = folder.with_name(f".{folder.name}.ckptflow-staging")
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(home / "lock", wait=False))
        except BlockingIOError:
            raise ResourceError(f"{folder}: another conversion is writing there; wait for it to end") from None
        stack.callback(shutil.rmtree, home)
        stack.callback(discard, home / "staged", folder)
        discard(home / "staged", folder)
        yield home / "staged"
