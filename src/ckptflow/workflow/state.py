"""The records that jobs leave for one another and for the next run, and whether the files still match them."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from ckptflow.errors import InputError, some
from ckptflow.records.digests import FileIdentity, new_digest
from ckptflow.records.documents import read_record
from ckptflow.records.manifest import Manifest
from ckptflow.system.machine import Usage, usable_threads
from ckptflow.system.stamps import Stamp, stamp_of
from ckptflow.verification.record import Record
from ckptflow.workflow.paths import DIGESTS, BuildPaths, ResultPaths

T = TypeVar("T")
_SECOND_NS = 10**9


def digest(*values: object) -> str:
    return new_digest(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]


def identify(files: Mapping[str, str]) -> dict[str, FileIdentity]:
    """Reads the files whose digests are not remembered."""
    from ckptflow.sources.memo import identify_all  # which most jobs can start without

    return identify_all(files, DIGESTS, usable_threads(8))


def read_if_valid(path: Path, kind: type[T]) -> T | None:
    """A record that is absent, or was written by a version with other fields, only means that work is redone."""
    try:
        return read_record(path, kind)
    except (FileNotFoundError, InputError):
        return None


class Content(msgspec.Struct, frozen=True):
    """Identifies a source wherever it lies."""

    size: int
    digest: str


class Snapshot(msgspec.Struct, frozen=True):
    """A source as the file system describes it, which takes no reading."""

    facts: str  # what shapes a result besides local files, such as pinned commits
    files: dict[str, str]
    stamps: dict[str, Stamp]

    @classmethod
    def take(cls, facts: str, files: dict[str, str]) -> "Snapshot":
        return cls(facts, files, {name: stamp_of(Path(path)) for name, path in files.items()})

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.stamps.values())

    def outwait_clock(self) -> None:
        """Where times are whole seconds, a second write within the same two would leave a stamp as it is."""
        coarse = [stamp.ctime_ns for stamp in self.stamps.values() if not stamp.ctime_ns % _SECOND_NS]
        time.sleep(min(2, max(0, 2 + (max(coarse, default=0) - time.time_ns()) / _SECOND_NS)))

    def content(self) -> Content:
        identities = identify(self.files)
        if changed := [path for name, path in self.files.items() if stamp_of(Path(path)) != self.stamps[name]]:
            raise InputError(f"{some(changed)}: changed since the run began; run again")
        return Content(self.size, digest(self.facts, identities))


class Written(msgspec.Struct, frozen=True):
    """The files of a result, apart from its manifest, and what they were made of."""

    files: dict[str, FileIdentity]
    stamps: dict[str, Stamp]
    content: Content
    plan: str  # see `recipes.plan_digest`
    source_name: str  # of a local source: its last name alone, since the report may be passed on
    usage: Usage

    def is_in(self, folder: Path) -> bool:
        """Reads only those files whose stamps have changed."""
        try:
            stamps = {name: stamp_of(folder / name) for name in self.files}
            if any(stamp.size != self.files[name].size for name, stamp in stamps.items()):
                return False
            touched = {name: str(folder / name) for name, stamp in stamps.items() if stamp != self.stamps[name]}
            return not touched or identify(touched).items() <= self.files.items()
        except (OSError, InputError):
            return False


class Saved(msgspec.Struct, frozen=True):
    manifest: Manifest
    written: Written
    is_reused: bool  # the published files were found to be right, and nothing was staged


class Verified(msgspec.Struct, frozen=True):
    record: Record
    usage: Usage


class Published(msgspec.Struct, frozen=True):
    """What lies in a result's folder."""

    build: BuildPaths
    written: Written
    manifest: str  # the digest of its bytes
    run: str | None  # the training run, by which the result is found once its checkpoint has been deleted

    def is_intact(self) -> bool:
        result = self.build.result
        try:
            return manifest_digest(result.manifest.read_bytes()) == self.manifest and self.written.is_in(result.folder)
        except OSError:
            return False


def manifest_digest(data: bytes) -> str:
    return new_digest(data).hexdigest()


def read_published(result: ResultPaths) -> Published | None:
    return read_if_valid(result.published, Published)


def stamps_in(folder: Path, files: Mapping[str, FileIdentity]) -> dict[str, Stamp]:
    return {name: stamp_of(folder / name) for name in files}


def owned_files(result: ResultPaths) -> list[str]:
    return read_if_valid(result.owned, list[str]) or []


def published_under(folder: Path, pattern: str) -> list[Published]:
    """`pattern` leads from `folder` to results' records."""
    paths = sorted(folder.glob(f"{pattern}/published.json"))
    return [published for path in paths if (published := read_if_valid(path, Published))]
