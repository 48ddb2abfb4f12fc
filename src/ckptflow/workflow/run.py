"""One reading of the Snakefile, as the rules see it: their inputs and parameters."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ckptflow.errors import exit_on_error
from ckptflow.records.digests import new_digest
from ckptflow.sources import describe_pin
from ckptflow.workflow import arguments, places
from ckptflow.workflow.config import read_matrix
from ckptflow.workflow.matrix import Model, Result
from ckptflow.workflow.places import ModelPlaces, ResultPlaces
from ckptflow.workflow.survey import Survey, take_over

_LOOKING_OPTIONS = r"-[SDl]|--((d3)?dag|(rule|file)graph|(detailed-)?summary|lint|report|list[\w-]*)(=.*)?"


def _only_looks(workflow: Any) -> bool:
    """While it reads a Snakefile, Snakemake tells of a dry run, but not of its other ways to run nothing."""
    return bool(workflow.output_settings.dryrun) or any(re.fullmatch(_LOOKING_OPTIONS, word) for word in sys.argv)


def _print_pins(models: Iterable[Model]) -> None:
    addresses = (address for model in models for address in (model.source, model.tokenizer))
    if pins := sorted({describe_pin(address) for address in addresses if address and address.commit}):
        refresh = f"To move to the newest commits: ckptflow update {shlex.quote(str(Path.cwd()))}"
        print(*pins, refresh, sep="\n", file=sys.stderr)


def _key(wildcards: Any) -> str:
    return f"{wildcards.model}/{wildcards.format}/{wildcards.dtype}"


class Run:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        with exit_on_error():
            self.matrix = read_matrix(config, [Path(path) for path in workflow.overwrite_configfiles])
            # A cluster job reads the Snakefile too, but only the process that submitted it may change anything.
            if is_in_charge := workflow.is_main_process and not _only_looks(workflow):
                take_over(Path.cwd())
            self._survey = Survey(self.matrix)
            if workflow.is_main_process:
                _print_pins(self._survey.models.values())
                (self._survey.remove_stale if is_in_charge else self._survey.mark_stale)()
            in_conda = any(str(method) == "conda" for method in workflow.deployment_settings.deployment_method)
            self._scripts = arguments.script_runner(in_conda=in_conda)

    # Inputs

    def _last_output(self, result: Result) -> Path:
        if result.model in self._survey.unavailable:
            return ModelPlaces(result.model).file("unavailable")
        return ResultPlaces(result.key).verified

    def _last_outputs(self, results: Iterable[Result]) -> list[str]:
        return sorted({str(self._last_output(result)) for result in results})

    def all_results(self) -> list[str]:
        return self._last_outputs(self.matrix.results.values())

    def all_receipts(self) -> list[str]:
        return [str(places.receipt(repo)) for repo in self.matrix.repos]

    def repo_results(self, wildcards: Any) -> list[str]:
        return self._last_outputs(self.matrix.repos[wildcards.repo])

    # Parameters. Snakemake does not track those that take `output`, so a path alone causes no rebuild.

    def script(self, stage: str) -> Callable[[Any, Any], str]:
        return lambda wildcards, output: f"{self._scripts}{stage}.py"

    def model_recipe(self, wildcards: Any) -> str:
        return self._survey.model_recipes.get(wildcards.model, "")

    def build_recipe(self, wildcards: Any) -> str:
        return self._survey.recipes[_key(wildcards)].build

    def check_recipe(self, wildcards: Any) -> str:
        return self._survey.recipes[_key(wildcards)].check

    def why_unavailable(self, wildcards: Any) -> str:
        return self._survey.unavailable[wildcards.model]

    def download_arguments(self, wildcards: Any, output: Any) -> str:
        return arguments.download(self._survey.models[wildcards.model])

    def load_arguments(self, wildcards: Any) -> str:
        return arguments.load(self.matrix.models[wildcards.model])

    def remap_arguments(self, wildcards: Any) -> str:
        return arguments.remap(self.matrix.results[_key(wildcards)])

    def upload_arguments(self, wildcards: Any) -> str:
        return arguments.upload(self.matrix.repos[wildcards.repo])

    def hub(self, wildcards: Any) -> str:
        """A digest, since the address may hold a password."""
        return new_digest(os.environ.get("HF_ENDPOINT", "").encode()).hexdigest()
