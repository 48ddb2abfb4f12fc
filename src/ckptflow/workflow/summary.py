"""The last lines of a run: what was made, what the formats could not hold, and what failed and why."""

from pathlib import Path
from typing import NamedTuple

from ckptflow.records.documents import read_record
from ckptflow.stages.upload import Receipt
from ckptflow.verification.record import Record
from ckptflow.workflow import places
from ckptflow.workflow.builds import Saved
from ckptflow.workflow.scripting import DONE


class Job(NamedTuple):
    rule: str
    subject: str  # a model, a result's key or a repo
    log: Path


def _reason(job: Job) -> str | None:
    """None for a job that succeeded, or never started."""
    if not job.log.exists():
        return None
    lines = job.log.read_text(errors="replace").splitlines()
    if errors := [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]:
        return errors[-1]
    if lines[-1:] == [DONE]:
        return None
    return f"it crashed or was killed, perhaps for want of memory; see {job.log}"


def failures(jobs: list[Job]) -> dict[str, str]:
    return {job.subject or "report": f"{job.rule}: {reason}" for job in jobs if (reason := _reason(job))}


def _made(job: Job) -> list[str]:
    result = places.ResultPlaces(job.subject)
    if job.rule == "verify" and result.verified.exists():
        record, notes = read_record(result.verified, Record), read_record(result.saved, Saved).manifest.notes
        return [f"{result.folder}: {record.verdict}", *(f"  note: {note}" for note in notes + record.notes)]
    if job.rule == "upload" and places.receipt(job.subject).exists():
        receipt = read_record(places.receipt(job.subject), Receipt)
        kept = (
            ["  note: its model card was written or edited by a person, and is left as it was"]
            if receipt.card_kept
            else []
        )
        return [f"{receipt.repo}: uploaded as commit {receipt.commit}", *kept]
    return []


def text(jobs: list[Job], failed: dict[str, str]) -> str:
    lines = [line for job in sorted(jobs, key=lambda job: (job.rule == "upload", job.subject)) for line in _made(job)]
    if places.REPORT.exists():
        lines.append(f"Report: {places.REPORT.absolute()}")
    if failed:
        lines += [f"\n{len(failed)} failed:", *(f"  {subject}: {reason}" for subject, reason in sorted(failed.items()))]
    return "\n".join(["", *lines])
