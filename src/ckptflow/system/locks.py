"""Locks between processes. A holder that dies never blocks the next one for good."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # Lustre without `flock`, NFS without its lock daemon
LEASE_SECONDS = 30.0


@contextmanager
def exclusive(lock: Path, *, wait: bool, transient: bool = False) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if another process holds it. A `transient` lock leaves no file behind."""
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            file = held.enter_context(lock.open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                held.enter_context(_lease(lock.with_name(f"{lock.name}.lease"), wait))
            if _is_at(file, lock):  # or else its last holder removed it while we waited
                if transient:
                    held.callback(_remove, file, lock)
                yield
                return


def _is_at(file: IO[str], path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _remove(file: IO[str], lock: Path) -> None:
    """The name must go while the lock is held, but NFS keeps a file that is deleted while open. So it moves first."""
    with suppress(FileNotFoundError):
        released = lock.rename(lock.with_name(f"{lock.name}.released"))
        file.close()
        released.unlink()


@contextmanager
def _lease(marker: Path, wait: bool) -> Iterator[None]:
    """A marker that its holder keeps refreshing. Another host must watch it for a while to tell that it is stale."""
    from filelock import SoftFileLease, Timeout

    lease = SoftFileLease(marker, lease_duration=LEASE_SECONDS)
    is_remote = (owner := lease.owner) is not None and owner.hostname != socket.gethostname()
    try:
        lease.acquire(timeout=-1 if wait else LEASE_SECONDS * 1.2 if is_remote else 0)
    except Timeout:
        raise BlockingIOError(errno.EWOULDBLOCK, "held by another process", str(marker)) from None
    try:
        yield
    finally:
        lease.release()
