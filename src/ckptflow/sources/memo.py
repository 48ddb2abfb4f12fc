"""Digests of files, remembered for as long as the file system says that they are unchanged."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ckptflow.digests import FileIdentity, identify, new_digest
from ckptflow.documents import read_record, write_record
from ckptflow.errors import InputError

SECOND_NS = 10**9


class Stamp(msgspec.Struct, frozen=True):
    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int  # unlike mtime, cannot be set back


class Memo(msgspec.Struct, frozen=True):
    stamp: Stamp
    identity: FileIdentity


def identify_all(files: Mapping[str, str], memo: Path | None, threads: int) -> dict[str, FileIdentity]:
    names = sorted(files)
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(names, pool.map(lambda name: _identify(Path(files[name]), memo), names), strict=True))


def remember(path: Path, identity: FileIdentity, memo: Path) -> None:
    """For a file that was digested as it was written."""
    write_record(_entry(path, memo), Memo(_stamp(path), identity))


def _entry(path: Path, memo: Path) -> Path:
    return memo / f"{new_digest(os.fsencode(path.resolve())).hexdigest()}.json"


def _identify(path: Path, memo: Path | None) -> FileIdentity:
    started_ns, stamp = time.time_ns(), _stamp(path)
    entry = _entry(path, memo) if memo else None
    if entry and entry.exists() and (known := read_record(entry, Memo)).stamp == stamp:
        return known.identity
    identity = identify(path)
    if _stamp(path) != stamp:
        raise InputError(f"{path}: changed while it was being read; run again once it is fully written")
    # A second write within the same tick of the file system's clock would leave the stamp as it is.
    tick_ns = SECOND_NS // 20 if stamp.ctime_ns % SECOND_NS else 2 * SECOND_NS
    if entry and started_ns - stamp.ctime_ns > tick_ns:
        write_record(entry, Memo(stamp, identity))
    return identity


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
