"""Digests of files, remembered for as long as the file system says that they are unchanged."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import cast

import msgspec

from ckptflow.errors import InputError
from ckptflow.records.digests import READ_BYTES, FileIdentity, identify, new_digest
from ckptflow.records.documents import read_record, write_record
from ckptflow.system.stamps import Stamp, stamp_of

SECOND_NS = 10**9

Identities = dict[str, FileIdentity]


class Memo(msgspec.Struct, frozen=True):
    stamp: Stamp
    identity: FileIdentity


@contextmanager
def identifying(
    files: Mapping[str, str], memo: Path | None, threads: int, read_bytes: int = READ_BYTES
) -> Iterator[Callable[[], Identities]]:
    """Digests in the background. Call what this yields to wait for the result."""
    abandoned = Event()
    with ThreadPoolExecutor(threads) as pool:
        try:
            jobs = {
                name: pool.submit(_identify, Path(files[name]), memo, abandoned, read_bytes) for name in sorted(files)
            }
            yield lambda: {name: job.result() for name, job in jobs.items()}
        finally:
            abandoned.set()


def identify_all(files: Mapping[str, str], memo: Path | None, threads: int) -> Identities:
    if memo and all((known := {name: _recall(Path(files[name]), memo) for name in sorted(files)}).values()):
        return cast(Identities, known)  # without starting a thread
    with identifying(files, memo, threads) as identities:
        return identities()


def _recall(path: Path, memo: Path) -> FileIdentity | None:
    entry = _entry(path, memo)
    return known.identity if entry.exists() and (known := read_record(entry, Memo)).stamp == stamp_of(path) else None


def _entry(path: Path, memo: Path) -> Path:
    return memo / f"{new_digest(os.fsencode(path.resolve())).hexdigest()}.json"


def _identify(path: Path, memo: Path | None, abandoned: Event, read_bytes: int) -> FileIdentity:
    if memo and (known := _recall(path, memo)):
        return known
    started_ns, stamp = time.time_ns(), stamp_of(path)
    identity = identify(path, abandoned, read_bytes)
    if stamp_of(path) != stamp:
        raise InputError(f"{path}: changed while it was being read; run again once it is fully written")
    # A second write within the same tick of the file system's clock would leave the stamp as it is.
    tick_ns = SECOND_NS // 20 if stamp.ctime_ns % SECOND_NS else 2 * SECOND_NS
    if memo and started_ns - stamp.ctime_ns > tick_ns:
        write_record(_entry(path, memo), Memo(stamp, identity))
    return identity
