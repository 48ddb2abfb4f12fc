"""The layout of a working directory. With wildcards for a name or key, these are the rules' patterns."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ckptflow.stages.publish import share_a_mount

RESULTS, STATE = Path("results"), Path(".ckptflow")
REPORT, DIGESTS, RUN_LOCK = RESULTS / "report.html", STATE / "digests", STATE / "run.lock"
BUILDS = STATE / "builds"
FAILED_MARK = STATE / "failed"  # the report is that of a failed run, so the next run must write it again


@dataclass(frozen=True)
class ModelPlaces:
    name: str

    def file(self, name: str) -> Path:
        return STATE / "models" / self.name / name

    @property
    def source(self) -> Path:
        return self.file("source.json")

    @property
    def index(self) -> Path:
        return self.file("index.json")

    @property
    def size(self) -> Path:
        return self.file("size.json")


@dataclass(frozen=True)
class ResultPlaces:
    key: str  # model/format/dtype

    def file(self, name: str) -> Path:
        return BUILDS / self.key / name

    @property
    def folder(self) -> Path:
        return RESULTS / self.key

    @property
    def staged(self) -> Path:
        return staging_root() / self.key

    @property
    def plan(self) -> Path:
        return self.file("plan.json")

    @property
    def saved(self) -> Path:
        return self.file("saved.json")

    @property
    def verified(self) -> Path:
        return self.file("verification.json")


@cache
def staging_root() -> Path:
    """On the file system of results/, which may be a link or a mount, so that publishing is a rename."""
    apart = RESULTS.exists() and not share_a_mount(RESULTS, STATE)
    return RESULTS / ".ckptflow-staging" if apart else STATE / "staging"


def receipt(repo: str) -> Path:
    return STATE / "uploads" / f"{repo}.json"
