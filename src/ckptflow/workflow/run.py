"""One reading of the Snakefile: what is asked for, what is out of date, and what the rules need to know."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ckptflow.digests import new_digest
from ckptflow.errors import CkptflowError, InputError, ResourceError, exit_on_error, own_errors
from ckptflow.locks import exclusive
from ckptflow.sources import Address, describe_pin, pin
from ckptflow.workflow import arguments, freshness, places, recipes, summary
from ckptflow.workflow.config import read_matrix
from ckptflow.workflow.home import LOCK_FILE
from ckptflow.workflow.matrix import Model, Result
from ckptflow.workflow.places import ModelPlaces, ResultPlaces

_STALE = " (out of date)"
_LOOKING_OPTIONS = r"-[SDl]|--((d3)?dag|(rule|file)graph|(detailed-)?summary|lint|report|list[\w-]*)(=.*)?"


@cache  # one process may read the Snakefile more than once; the lock lasts as long as the cache
def _lock_directory(directory: Path) -> ExitStack:
    held = ExitStack()
    try:
        held.enter_context(exclusive(directory / places.RUN_LOCK, wait=False))
    except BlockingIOError:
        raise ResourceError(f"{directory}: another run is working here; wait for it to end") from None
    return held


def _check_report_is_ours() -> None:
    is_first_run = not places.BUILDS.exists()
    if is_first_run and places.REPORT.exists() and b"<title>ckptflow report" not in places.REPORT.read_bytes():
        raise InputError(f"{places.REPORT.absolute()}: ckptflow did not write it, and would replace it; move it away")


def _check_is_settled(model: Model, rebuilt: set[Path]) -> None:
    for address in (model.source, model.tokenizer):
        path = address and address.kind == "local" and Path(address.location).resolve()
        if path and not rebuilt.isdisjoint((path, *path.parents)):
            raise InputError(f"{address}: is a result that this run rebuilds; run again to convert the new one")


def _only_looks(workflow: Any) -> bool:
    """While it reads a Snakefile, Snakemake tells of a dry run, but not of its other ways to run nothing."""
    return bool(workflow.output_settings.dryrun) or any(re.fullmatch(_LOOKING_OPTIONS, word) for word in sys.argv)


def _key(wildcards: Any) -> str:
    return f"{wildcards.model}/{wildcards.format}/{wildcards.dtype}"


class Run:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow = workflow
        self._models: dict[str, Model] = {}  # pinned, and only those whose source can be read
        self._model_recipes: dict[str, str] = {}
        self._recipes: dict[str, tuple[str, str]] = {}
        self._unavailable: dict[str, str] = {}
        self._jobs: list[summary.Job] = []
        with exit_on_error():
            self.matrix = read_matrix(config, [Path(path) for path in workflow.overwrite_configfiles])
            # A cluster job reads the Snakefile too, but only the process that submitted it may change anything.
            self._is_in_charge = workflow.is_main_process and not _only_looks(workflow)
            if self._is_in_charge:
                _lock_directory(Path.cwd())
                _check_report_is_ours()
            for model in self.matrix.models.values():
                self._prepare(model)
            if workflow.is_main_process:
                self._review()
                self._print_pins()
            in_conda = any(str(method) == "conda" for method in workflow.deployment_settings.deployment_method)
            self._scripts = arguments.script_runner(in_conda=in_conda)

    @contextmanager
    def _on_its_own(self, model: str) -> Iterator[None]:
        """A source that cannot be read fails as a job of its own, so that it does not stop the others."""
        try:
            with own_errors():
                yield
        except CkptflowError as error:
            self._unavailable[model] = str(error)

    def _prepare(self, model: Model) -> None:
        with self._on_its_own(model.name):
            model = model._replace(
                source=pin(model.source, LOCK_FILE), tokenizer=model.tokenizer and pin(model.tokenizer, LOCK_FILE)
            )
            self._model_recipes[model.name] = recipes.model_recipe(model)
            self._models[model.name] = model

    def _review(self) -> None:
        results = [result for result in self.matrix.results.values() if result.model in self._models]
        found = {
            r.key: freshness.result_freshness(ResultPlaces(r.key), *self._recipe(r), self.matrix.level) for r in results
        }
        if not self._is_in_charge:  # a dry run removes no record, so it shows Snakemake changed parameters instead
            for key, (is_saved, is_verified) in found.items():
                build, check = self._recipes[key]
                self._recipes[key] = build + _STALE * (not is_saved), check + _STALE * (not is_verified)
            return
        for key, state in found.items():
            freshness.settle_result(ResultPlaces(key), *self._recipes[key], state)
        needed = {result.model for result in results if not found[result.key].is_verified}
        rebuilt = {ResultPlaces(key).folder.resolve() for key, state in found.items() if not state.is_saved}
        for name, model in self._models.items():
            with self._on_its_own(name):
                _check_is_settled(model, rebuilt)
                freshness.settle_model(model, self._model_recipes[name], is_needed=name in needed)
        freshness.clear_staging(keep={key for key, state in found.items() if state.is_saved})
        if places.FAILED_MARK.exists():
            places.REPORT.unlink(missing_ok=True)
            places.FAILED_MARK.unlink()

    def _recipe(self, result: Result) -> tuple[str, str]:
        if result.key not in self._recipes:
            build = recipes.build_recipe(self._model_recipes.get(result.model, "null"), result.target)
            self._recipes[result.key] = build, recipes.check_recipe(build, self.matrix.level)
        return self._recipes[result.key]

    def _print_pins(self) -> None:
        addresses: list[Address | None] = [
            a for model in self._models.values() for a in (model.source, model.tokenizer)
        ]
        if pins := sorted({describe_pin(address) for address in addresses if address and address.kind == "hub"}):
            print(
                *pins,
                f"To move to the newest commits: ckptflow update {shlex.quote(str(Path.cwd()))}",
                sep="\n",
                file=sys.stderr,
            )

    # Inputs

    def _verified(self, results: list[Result]) -> list[str]:
        return sorted(
            {
                str(
                    ModelPlaces(r.model).file("unavailable")
                    if r.model in self._unavailable
                    else ResultPlaces(r.key).verified
                )
                for r in results
            }
        )

    def all_results(self) -> list[str]:
        return self._verified(list(self.matrix.results.values()))

    def all_receipts(self) -> list[str]:
        return [str(places.receipt(repo)) for repo in self.matrix.repos]

    def repo_results(self, wildcards: Any) -> list[str]:
        return self._verified(self.matrix.repos[wildcards.repo])

    # Parameters. Snakemake does not track those that take `output`, so a path alone causes no rebuild.

    def script(self, stage: str) -> Callable[[Any, Any], str]:
        return lambda wildcards, output: f"{self._scripts}{stage}.py"

    def model_recipe(self, wildcards: Any) -> str:
        return self._model_recipes.get(wildcards.model, "")

    def build_recipe(self, wildcards: Any) -> str:
        return self._recipe(self.matrix.results[_key(wildcards)])[0]

    def check_recipe(self, wildcards: Any) -> str:
        return self._recipe(self.matrix.results[_key(wildcards)])[1]

    def why_unavailable(self, wildcards: Any) -> str:
        return self._unavailable[wildcards.model]

    def download_arguments(self, wildcards: Any, output: Any) -> str:
        return arguments.download(self._models.get(wildcards.model, self.matrix.models[wildcards.model]))

    def load_arguments(self, wildcards: Any) -> str:
        return arguments.load(self.matrix.models[wildcards.model])

    def remap_arguments(self, wildcards: Any) -> str:
        return arguments.remap(self.matrix.results[_key(wildcards)])

    def upload_arguments(self, wildcards: Any) -> str:
        return arguments.upload(self.matrix.repos[wildcards.repo])

    def hub(self, wildcards: Any) -> str:
        """A digest, since the address may hold a password."""
        return new_digest(os.environ.get("HF_ENDPOINT", "").encode()).hexdigest()

    # Handlers

    def start(self) -> None:
        """Refuses before the first conversion what would stop an upload after the last."""
        jobs = list(self._workflow.dag.needrun_jobs())
        self._jobs = [summary.Job(job.rule.name, "/".join(job.wildcards), Path(log)) for job in jobs for log in job.log]
        for job in self._jobs:
            job.log.unlink(missing_ok=True)
        if repos := [job.subject for job in self._jobs if job.rule == "upload"]:
            from ckptflow.stages.upload import check_access

            with exit_on_error():
                if self.matrix.level == "none":
                    raise InputError("only verified results are uploaded; set `verify` to full or tensors")
                check_access(repos)

    def end(self, *, succeeded: bool) -> None:
        failures = {} if succeeded else summary.failures(self._jobs)
        if failures:
            from ckptflow.workflow.report import write_report

            places.FAILED_MARK.touch()
            write_report(list(self.matrix.results), places.REPORT, failures)
        print(summary.text(self._jobs, failures), file=sys.stderr)
