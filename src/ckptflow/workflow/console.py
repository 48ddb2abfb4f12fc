"""The brief output of `ckptflow run`: progress, and one line for each result. Snakemake's own goes to its log alone."""

import logging
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from ckptflow.errors import some
from ckptflow.workflow import summary

_ABOUT_A_FAILED_JOB = ("CalledProcessError", "Exiting because a job", "At least one job did not complete")
_FIRST_UPDATE_SECONDS, _LONGEST_SILENCE_SECONDS = 15, 600  # where the output is a file, the pauses double


class BriefFilter(logging.Filter):
    """Lets through only the errors that the closing summary would not explain."""

    def __init__(self, workflow: Any) -> None:
        super().__init__()
        self._workflow = workflow
        self.job_errors: list[str] = []
        for handler in logger.handlers:
            if handler.name == "DefaultStreamHandler":
                self._handler = handler
                handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        message, event = str(record.msg), getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED or message.startswith("Assuming unrestricted"):
            return False
        if not self._workflow.executor_plugin:  # `--summary` and the like, whose output is the point
            return True
        if event in (LogEvent.JOB_ERROR, LogEvent.GROUP_ERROR):
            self.job_errors.append(self._handler.format(record))
            return False
        if record.levelno >= logging.ERROR:
            return not any(words in message for words in _ABOUT_A_FAILED_JOB)
        return message.startswith(("Nothing to be done", "Terminating processes", "Will exit after"))


class Progress:
    """Watches the jobs from a thread. It learns how far each is from its log, so it works on a cluster too."""

    def __init__(self, workflow: Any, jobs: Mapping[Any, summary.Job]) -> None:
        self._workflow, self._jobs = workflow, jobs
        self._awaited = [job for job, described in jobs.items() if described.stage in ("publish", "upload")]
        self._total, self._stopped = len(self._awaited), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        from tqdm import tqdm

        is_terminal, pause = sys.stderr.isatty(), _FIRST_UPDATE_SECONDS
        next_update = time.monotonic() + pause
        with tqdm(bar_format="[{elapsed}] {desc}", leave=False, dynamic_ncols=True, disable=not is_terminal) as bar:
            while True:
                is_last = self._stopped.wait(0.25)
                for job in [job for job in self._awaited if self._workflow.dag.finished(job)]:
                    self._awaited.remove(job)
                    bar.write(str(summary.outcome(self._jobs[job])), sys.stderr)
                if is_last:
                    return
                if is_terminal:
                    bar.set_description_str(self._status())
                elif time.monotonic() > next_update:
                    print(self._status(), file=sys.stderr)
                    next_update += (pause := min(2 * pause, _LONGEST_SILENCE_SECONDS))

    def _status(self) -> str:
        submitted = [job for each in tuple(self._workflow.scheduler.running) for job in _members(each)]
        running = [self._jobs[job] for job in submitted if job in self._jobs]
        started = [job.progress() for job in sorted(running) if job.is_under_way()]
        doing = some(started, 3) if started else "waiting"
        return f"{self._total - len(self._awaited)} of {self._total} done; {doing}"


def _members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]
