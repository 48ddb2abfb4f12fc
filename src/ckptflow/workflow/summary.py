"""What a run says of its jobs: what was made, what the formats could not hold, and what failed and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ckptflow.errors import some
from ckptflow.records.documents import read_record
from ckptflow.records.units import readable_size
from ckptflow.stages.upload import Receipt
from ckptflow.workflow import paths, state
from ckptflow.workflow.scripting import DONE, PROGRESS
from ckptflow.workflow.state import Saved, Verified

_MOST_NOTES = 10


class Job(NamedTuple):
    stage: str
    subject: str  # a model, a result's key or a repo; empty for the report
    log: Path

    @classmethod
    def of(cls, job: Any) -> "Job":
        names = (job.wildcards.get(name) for name in ("model", "format", "dtype", "repo"))
        return cls(job.rule.name, "/".join(filter(None, names)), Path(job.log[0]))

    def _logged(self) -> list[str] | None:
        try:
            return self.log.read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return None

    def is_under_way(self) -> bool:
        lines = self._logged()
        return lines is not None and lines[-1:] != [DONE]

    def failure(self) -> str | None:
        """Once the run has ended. None for a job that succeeded, or never started."""
        if not self.is_under_way():
            return None
        lines = self._logged() or []
        if errors := [n for n, line in enumerate(lines) if line.startswith("error: ")]:
            return " ".join(lines[errors[-1] :]).removeprefix("error: ")
        return f"it crashed or was killed, perhaps for want of memory; see {self.log}"

    def progress(self) -> str:
        logged = (line.removeprefix(PROGRESS) for line in reversed(self._logged() or []) if line.startswith(PROGRESS))
        return f"{self.stage} {self.subject} {next(logged, '')}".rstrip()


def failures(jobs: Iterable[Job]) -> dict[str, str]:
    return {job.subject or job.stage: f"{job.stage}: {reason}" for job in jobs if (reason := job.failure())}


def _records(job: Job) -> tuple[Saved, Verified]:
    build = read_record(paths.ResultPaths(job.subject).published, state.Published).build
    return read_record(build.saved, Saved), read_record(build.verified, Verified)


def outcome(job: Job) -> str | None:
    """One line on a finished job, if it made a result or an upload."""
    if job.stage == "publish":
        saved, verified = _records(job)
        size = readable_size(saved.manifest.size) + ", unchanged" * saved.is_reused
        return f"{paths.ResultPaths(job.subject).folder} ({size}): {verified.record.verdict}"
    if job.stage == "upload":
        receipt = read_record(paths.receipt(job.subject), Receipt)
        kept = "; its model card was written or edited by a person, and is left as it was" * receipt.card_kept
        return f"{receipt.repo}: uploaded as commit {receipt.commit}{kept}"
    return None


def notes(finished: Iterable[Job]) -> list[str]:
    """Each note once, with the results that it is about."""
    subjects = defaultdict(list)
    for job in finished:
        if job.stage == "publish":
            saved, verified = _records(job)
            for note in dict.fromkeys(saved.manifest.notes + verified.record.notes):
                subjects[note].append(job.subject)
    lines = [f"note: {some(keys, 2)}: {note}" for note, keys in subjects.items()]
    rest = [f"{len(lines) - _MOST_NOTES} more notes are in the report."] if len(lines) > _MOST_NOTES + 1 else []
    return lines[:_MOST_NOTES] + rest if rest else lines


def failure_lines(failed: Mapping[str, str]) -> list[str]:
    return [f"{len(failed)} failed:", *(f"  {subject}: {reason}" for subject, reason in sorted(failed.items()))]
