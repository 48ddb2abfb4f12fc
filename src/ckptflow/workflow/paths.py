"""The layout of a working directory. With wildcards in place of the names, these are the rules' patterns.

A stage's record lies under digests of all that shapes it, so a record that is out of date is simply not asked for.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from ckptflow.records.manifest import MANIFEST
from ckptflow.stages.publish import share_a_mount

RESULTS, STATE = Path("results"), Path(".ckptflow")
REPORT, DIGESTS, RUN_LOCK = RESULTS / "report.html", STATE / "digests", STATE / "run.lock"
MODELS, BUILDS = STATE / "models", STATE / "builds"
LAST_FAILURE = STATE / "failed"  # touched by a failed run, whose report the next run must replace
FORCED = "-forced"  # ends the name of a build or a check that may not reuse earlier work


class SourcePaths(NamedTuple):
    """One state of a model's source, as one version of the code reads it."""

    model: str
    source: str

    @property
    def folder(self) -> Path:
        return MODELS / self.model / self.source

    @property
    def source_json(self) -> Path:
        return self.folder / "source.json"

    @property
    def snapshot(self) -> Path:
        return self.folder / "snapshot.json"

    @property
    def index_json(self) -> Path:
        return self.folder / "index.json"

    @property
    def size(self) -> Path:
        return self.folder / "size.json"


class ResultPaths(NamedTuple):
    key: str  # model/format/dtype

    @property
    def model(self) -> str:
        return self.key.partition("/")[0]

    @property
    def folder(self) -> Path:
        return RESULTS / self.key

    @property
    def manifest(self) -> Path:
        return RESULTS / f"{self.key}/{MANIFEST}"

    @property
    def staged(self) -> Path:
        return staging_root() / self.key

    @property
    def records(self) -> Path:
        return BUILDS / self.key

    @property
    def lock(self) -> Path:
        return self.records / "lock"

    @property
    def owned(self) -> Path:
        """The names of the files published here, which may be restored even if they were edited."""
        return self.records / "owned.json"

    @property
    def published(self) -> Path:
        return BUILDS / f"{self.key}/published.json"

    @property
    def verification(self) -> Path:
        return self.records / "verification.json"


class BuildPaths(NamedTuple):
    """One making of a result. `build` and `check` differ from those of the result that it replaces."""

    key: str
    source: str
    recipe: str
    build: str
    check: str = ""  # <level>-<recipe of the verification>-<serial>

    @classmethod
    def of_record(cls, record: Path) -> "BuildPaths":
        """From the path of `saved` or `verified`."""
        model, format, dtype, planned, build, _ = record.relative_to(BUILDS).parts
        source, recipe = planned.split("-")
        return cls(f"{model}/{format}/{dtype}", source, recipe, build, record.stem)

    @property
    def result(self) -> ResultPaths:
        return ResultPaths(self.key)

    @property
    def source_paths(self) -> SourcePaths:
        return SourcePaths(self.result.model, self.source)

    @property
    def check_recipe(self) -> str:
        return "-".join(self.check.split("-")[:2])

    @property
    def plan(self) -> Path:
        return BUILDS / f"{self.key}/{self.source}-{self.recipe}/plan.json"

    @property
    def folder(self) -> Path:
        return BUILDS / f"{self.key}/{self.source}-{self.recipe}/{self.build}"

    @property
    def saved(self) -> Path:
        return self.folder / "saved.json"

    @property
    def verified(self) -> Path:
        return self.folder / f"{self.check}.json"


@cache
def staging_root() -> Path:
    """On the file system of results/, which may be a link or a mount, so that publishing is a rename."""
    apart = RESULTS.exists() and not share_a_mount(RESULTS, STATE)
    return RESULTS / ".ckptflow-staging" if apart else STATE / "staging"


def unavailable(model: str) -> Path:
    return MODELS / model / "unavailable"


def receipt(repo: str) -> Path:
    return STATE / "uploads" / f"{repo}.json"
