"""The end of stage 5: put a finished folder in its place, whole or not at all."""

import errno
import mmap
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckptflow.errors import ResourceError, own_errors
from ckptflow.records.checkpoint import Source
from ckptflow.records.manifest import MANIFEST
from ckptflow.stages.occupant import Occupant
from ckptflow.system.folders import exchange, files_under, flush, nearest_existing, remove_tree
from ckptflow.system.locks import exclusive

# Where a swap takes several steps, these endings tell the next run how far a killed one came.
ASIDE = ".previous"  # the old result, which is put back
READY = ".ready"  # the new result, verified, which goes in once the old one is deleted

_RESERVE_BYTES = 16 << 20  # of address space, never touched, so that we can still clean up when memory has run out


def check_replaceable(folder: Path, source: Source, owned: Collection[str] = ()) -> None:
    """A folder may be replaced only if it holds nothing but what its manifest describes, or `owned` names."""
    Occupant(folder, owned).check_replaceable(source)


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


def _marked(staged: Path, ending: str) -> Path:
    return staged.with_name(staged.name + ending)


def _delete_and_replace(folder: Path, ready: Path) -> None:
    """The manifest goes last, so that whatever a kill leaves can still be told from a person's files."""
    if folder.exists():
        for path in sorted(files_under(folder), key=lambda path: path == folder / MANIFEST):
            path.unlink()
        shutil.rmtree(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    ready.rename(folder)


@own_errors()
def discard(staged: Path, folder: Path) -> None:
    """Remove what an unfinished build left. If it was stopped in mid-swap, `folder` gets a whole result again."""
    aside, ready = _marked(staged, ASIDE), _marked(staged, READY)
    if aside.exists() and not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        aside.rename(folder)
    if ready.exists() and not Occupant(folder).foreign_files():
        _delete_and_replace(folder, ready)
    for leftover in (staged, aside, ready):
        remove_tree(leftover)


def _swap(staged: Path, folder: Path) -> None:
    if exchange(staged, folder):
        return
    try:
        folder.rename(_marked(staged, ASIDE))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A folder that came with a container's image, in an overlay's lower layer, can be deleted but not renamed.
        _delete_and_replace(folder, staged.rename(_marked(staged, READY)))
    else:
        staged.rename(folder)


@own_errors()
def publish_over(occupant: Occupant, staged: Path, source: Source) -> None:
    folder = occupant.folder
    flush(staged)
    occupant.check_replaceable(source)
    folder.parent.mkdir(parents=True, exist_ok=True)
    if folder.exists():
        shutil.copymode(folder, staged)  # it may be private on purpose
        _swap(staged, folder)
    else:
        staged.rename(folder)
    flush(folder.parent)
    discard(staged, folder)


def publish(staged: Path, folder: Path, source: Source, owned: Collection[str] = ()) -> None:
    publish_over(Occupant(folder, owned), staged, source)


def _remove_empty_parents(folder: Path, kept: Path) -> None:
    with suppress(OSError):
        for parent in folder.parents[: folder.parents.index(kept)]:
            parent.rmdir()


@contextmanager
def staging_beside(folder: Path) -> Iterator[Path]:
    """A place on the same file system for one conversion at a time. What a killed one left there is cleared."""
    staged, lock = (folder.with_name(f".{folder.name}.ckptflow-{role}") for role in ("staging", "lock"))
    with ExitStack() as stack:
        stack.callback(_remove_empty_parents, folder, existing := nearest_existing(folder.parent))
        try:
            stack.enter_context(exclusive(lock, wait=False, transient=True))
        except BlockingIOError:
            raise ResourceError(f"{folder}: another conversion is writing there; wait for it to end") from None
        except OSError as error:
            cause = error.strerror if existing.is_dir() else "it is not a folder"
            raise ResourceError(
                f"{folder}: the result is made beside this folder, but {existing} cannot be written to ({cause}); "
                "choose another place"
            ) from error
        stack.callback(discard, staged, folder)
        discard(staged, folder)
        stack.enter_context(mmap.mmap(-1, _RESERVE_BYTES))
        yield staged
