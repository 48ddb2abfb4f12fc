"""What happens just before the first job, and after the last."""

import sys
from pathlib import Path
from typing import Any

from ckptflow.errors import InputError, exit_on_error
from ckptflow.workflow import places, summary
from ckptflow.workflow.matrix import Matrix


class Handlers:
    def __init__(self, workflow: Any, matrix: Matrix) -> None:
        self._workflow, self._matrix = workflow, matrix
        self._jobs: list[summary.Job] = []

    def start(self) -> None:
        """Refuses before the first conversion what would stop an upload after the last."""
        jobs = self._workflow.dag.needrun_jobs()
        self._jobs = [summary.Job(job.rule.name, "/".join(job.wildcards), Path(log)) for job in jobs for log in job.log]
        for job in self._jobs:
            job.log.unlink(missing_ok=True)
        if repos := [job.subject for job in self._jobs if job.rule == "upload"]:
            from ckptflow.stages.upload import check_access

            with exit_on_error():
                if self._matrix.level == "none":
                    raise InputError("only verified results are uploaded; set `verify` to full or tensors")
                check_access(repos)

    def end(self, *, succeeded: bool) -> None:
        failures = {} if succeeded else summary.failures(self._jobs)
        if failures:
            from ckptflow.workflow.report import write_report

            places.FAILED_MARK.touch()
            write_report(list(self._matrix.results), places.REPORT, failures)
        print(summary.text(self._jobs, failures), file=sys.stderr)
