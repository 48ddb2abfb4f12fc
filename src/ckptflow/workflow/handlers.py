"""What happens just before the first job, and after the last. A dry run, `--summary` and the like get to neither."""

import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ckptflow.errors import InputError, ResourceError, exit_on_error
from ckptflow.system.locks import exclusive
from ckptflow.workflow import paths, summary
from ckptflow.workflow.console import BriefFilter, Progress
from ckptflow.workflow.home import BRIEF
from ckptflow.workflow.rule_functions import RuleFunctions


class Handlers:
    def __init__(self, workflow: Any, functions: RuleFunctions) -> None:
        self._workflow, self._functions, self._held = workflow, functions, ExitStack()
        self._jobs: dict[Any, summary.Job] = {}
        self._progress: Progress | None = None
        output = workflow.output_settings
        wants_details = output.dryrun or output.verbose or output.printshellcmds or output.debug_dag
        is_brief = os.environ.get(BRIEF) and workflow.is_main_process and not wants_details
        self._brief = BriefFilter(workflow) if is_brief else None

    def start(self) -> None:
        workflow = self._workflow
        self._jobs = {job: summary.Job.of(job) for job in workflow.dag.needrun_jobs() if job.log}
        with exit_on_error():
            try:
                self._held.enter_context(exclusive(paths.RUN_LOCK, wait=False))
            except BlockingIOError:
                raise ResourceError(f"{Path.cwd()}: another run is working here; wait for it to end") from None
            self._check_uploads()
        for job in self._jobs.values():
            for earlier in (job.log, *job.log.parent.glob(f"{job.stage}.*log")):  # those of other recipes too
                earlier.unlink(missing_ok=True)
        if self._brief:
            self._progress = Progress(workflow, self._jobs)

    def _check_uploads(self) -> None:
        """Refuses before the first conversion what would stop an upload after the last."""
        if repos := [job.subject for job in self._jobs.values() if job.stage == "upload"]:
            from ckptflow.stages.upload import check_access

            if self._functions.matrix.level == "none":
                raise InputError("only verified results are uploaded; set `verify` to full or tensors")
            check_access(repos)

    def end(self, *, succeeded: bool) -> None:
        if self._progress:
            self._progress.stop()
        finished = sorted(described for job, described in self._jobs.items() if self._workflow.dag.finished(job))
        finished = [job for job in finished if job.log.exists()]  # `--touch` finishes a job without running it
        failed = {} if succeeded else summary.failures(self._jobs.values())
        deleted = self._deleted_checkpoints(failed)
        failed = {subject: reason for subject, reason in failed.items() if subject.partition("/")[0] not in deleted}
        if failed or deleted:
            self._write_report(failed)
        lines = [] if self._progress else ["", *filter(None, map(summary.outcome, finished))]
        lines += [*summary.notes(finished), *(f"{name}: deleted before it was converted" for name in sorted(deleted))]
        if paths.REPORT.exists():
            lines.append(f"Report: {paths.REPORT.absolute()}")
        if failed:
            lines += summary.failure_lines(failed)
        elif self._brief and not succeeded and not deleted:
            lines += self._brief.job_errors[-1:]  # no job's log says why, as when a cluster refuses the submission
        print(*lines, sep="\n", file=sys.stderr)
        self._held.close()
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.cancel()  # Snakemake's rate limiter leaves one, for which every run would wait a second
        has_uploads = any(job.stage == "upload" for job in self._jobs.values())
        if deleted and not failed and not has_uploads:
            sys.exit(0)

    def _deleted_checkpoints(self, failed: dict[str, str]) -> set[str]:
        """A trainer that keeps only its last few checkpoints may delete one while the run lasts."""
        models = filter(None, (self._functions.matrix.models.get(subject.partition("/")[0]) for subject in failed))
        return {model.name for model in models if model.run and not os.path.lexists(model.source.location)}

    def _write_report(self, failed: dict[str, str]) -> None:
        from ckptflow.workflow.report import write_report

        if any(job.rule.name == "summarise" for job in self._workflow.dag.jobs):
            paths.LAST_FAILURE.touch()
            shown = {subject: self._without_folders(reason) for subject, reason in failed.items()}
            write_report(self._functions.reported_keys, paths.REPORT, shown)

    def _without_folders(self, message: str) -> str:
        """The report removes whatever looks like a path, but only the config knows where one with `, ` in it ends."""
        addresses = (each for m in self._functions.matrix.models.values() for each in (m.source, m.tokenizer, m.base))
        folders = {Path.cwd(), *(Path(each.location).parent for each in addresses if each and each.kind == "local")}
        for folder in sorted((f"{folder}/" for folder in folders if folder.name), key=len, reverse=True):
            message = message.replace(folder, "")
        return message
