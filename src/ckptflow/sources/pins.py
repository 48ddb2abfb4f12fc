"""`ckptflow.lock`: the commit that each Hub revision stands for in one project."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec

from ckptflow.errors import own_errors
from ckptflow.records.documents import read_record, write_record
from ckptflow.sources.address import COMMIT, Address, parse_address
from ckptflow.sources.bases import finding_base, named_base
from ckptflow.system.locks import exclusive


class Lock(msgspec.Struct, frozen=True):
    commits: dict[str, Annotated[str, msgspec.Meta(pattern=f"^{COMMIT}$")]]  # by hf://ORG/REPO@REVISION


@own_errors()
def pin(address: Address, lock: Path) -> Address:
    """A Hub address with its commit, which only the first call asks the Hub for."""
    if address.kind != "hub" or address.commit:
        return address
    key = msgspec.structs.replace(address, path="").at(address.revision)
    commit = _read(lock).get(key)
    if not commit:
        resolved = _resolve(address)
        with _editing(lock) as commits:
            commit = commits.setdefault(key, resolved)  # another process may have been first
    return msgspec.structs.replace(address, commit=commit)


@own_errors()
def pin_base(address: Address, base: Address | None, lock: Path) -> Address | None:
    """The base of a pinned source, itself pinned: `base`, or else the one that an adapter names."""
    if base:
        return pin(base, lock)
    if not (named := named_base(address)):
        return None
    with finding_base(address):
        return pin(named, lock)


@own_errors()
def refresh_pins(lock: Path) -> list[str]:
    """Move every pin to where its revision points now, and describe those that moved."""
    old = _read(lock)
    moved = {key: commit for key in old if (commit := _resolve(parse_address(key))) != old[key]}
    with _editing(lock) as commits:
        commits.update(moved)
    return [f"{key}: {old[key]} -> {commit}" for key, commit in moved.items()]


def describe_pin(address: Address) -> str:
    return f"{address} is pinned to commit {address.commit}"


def _resolve(address: Address) -> str:
    from ckptflow.sources.snapshots import snapshot

    return snapshot(address).commit


def _read(lock: Path) -> dict[str, str]:
    return read_record(lock, Lock).commits if lock.exists() else {}


@contextmanager
def _editing(lock: Path) -> Iterator[dict[str, str]]:
    # The file is replaced, so a lock on it would not hold.
    with exclusive(lock.with_name(f".{lock.name}.guard"), wait=True, transient=True):
        before = _read(lock)
        yield (commits := dict(before))
        if commits != before:
            write_record(lock, Lock(commits))
