"""The input functions and parameters of the rules. Nothing is looked at until Snakemake calls one."""

import atexit
import gc
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ckptflow.errors import InputError, exit_on_error, some
from ckptflow.records.digests import new_digest
from ckptflow.sources import describe_pin
from ckptflow.workflow import commands, paths
from ckptflow.workflow.config import read_matrix
from ckptflow.workflow.deletion import delete_results_with_their_manifests
from ckptflow.workflow.home import LOCK_FILE
from ckptflow.workflow.matrix import Result
from ckptflow.workflow.paths import ResultPaths
from ckptflow.workflow.resolver import Found, Resolver, Unavailable
from ckptflow.workflow.resources import limit_local_memory
from ckptflow.workflow.state import digest

TIDIED = paths.STATE / "tidied"
_BEFORE_VERIFY = ("download", "load", "remap", "save")


def _key(wildcards: Any) -> str:
    return f"{wildcards.model}/{wildcards.format}/{wildcards.dtype}"


class RuleFunctions:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow = workflow
        self._prepare, self._is_module = cache(self._prepare_once), not workflow.modifier.is_main_snakefile()
        if not self._is_module:  # collecting while thousands of jobs are made, and again at exit, frees nothing
            gc.set_threshold(100_000)
            atexit.register(gc.freeze)
        with exit_on_error():
            self.matrix = read_matrix(config, [Path(path) for path in workflow.overwrite_configfiles])
        self.resolver = Resolver(self.matrix, lambda: self._lock_file, self._forced)
        self._in_conda = any(str(method) == "conda" for method in workflow.deployment_settings.deployment_method)

    def _prepare_once(self) -> None:
        """What has to wait until Snakemake has chosen its executor and begun its graph of jobs."""
        delete_results_with_their_manifests(self._workflow.dag)
        if not self._is_module:
            limit_local_memory(self._workflow)

    @cached_property
    def _lock_file(self) -> Path:
        """Only a run that executes jobs may pin a revision for good. Any other works on a copy."""
        if self._workflow.executor_plugin and not self._workflow.dryrun:
            return LOCK_FILE
        self._scratch = TemporaryDirectory()
        copy = Path(self._scratch.name) / LOCK_FILE.name
        return shutil.copyfile(LOCK_FILE, copy) if LOCK_FILE.exists() else copy

    def _forced(self, key: str) -> set[str]:
        """A stage that the user forces must do its work, where it would otherwise find that it need not."""
        settings = self._workflow.dag_settings
        names = settings.forcerun | (settings.targets if settings.forcetargets else set())
        if not names and not settings.forceall:
            return set()
        rules = {name.rpartition("_")[2] for name in map(str, names)}  # a module's rules have a prefix
        is_named = ResultPaths(key).manifest in map(Path, names)
        if settings.forceall or is_named or rules.intersection(_BEFORE_VERIFY):
            return {"save", "verify"}
        return rules & {"verify"}

    # Inputs

    def verified_build(self, wildcards: Any) -> str:
        self._prepare()
        with exit_on_error():
            if (key := _key(wildcards)) not in self.matrix.results:
                raise InputError(f"results/{key}: the config has no such result; it has {some(self.matrix.results)}")
            build = self.resolver.build(key)
        manifest = ResultPaths(key).manifest
        if (not build or key in self.resolver.outdated) and manifest.exists():
            # Snakemake notices a new input only through its metadata, which may be lost or switched off.
            self._workflow.dag.forcefiles.add(str(manifest))
        return str(build.verified if build else paths.unavailable(wildcards.model))

    def _wanted(self, results: Iterable[Result]) -> list[Result]:
        return [result for result in results if not self.resolver.is_unfinished(result.model)]

    @cached_property
    def result_keys(self) -> list[str]:
        return [result.key for result in self._wanted(self.matrix.results.values())]

    @cached_property
    def _manifests(self) -> list[str]:
        with exit_on_error():
            _check_report_is_ours()
            self._announce()
        active = {model.run for model in self.matrix.models.values()} | set(self.resolver.retired.values())
        empty_runs = [paths.unavailable(run) for run in self.matrix.runs if run not in active]
        return [*(str(ResultPaths(key).manifest) for key in self.result_keys), *map(str, empty_runs)]

    def all_manifests(self, wildcards: Any) -> list[str]:
        return self._manifests

    def tidying(self, wildcards: Any) -> list[str]:
        return [str(TIDIED)] if self.resolver.leftovers else []

    def all_receipts(self, wildcards: Any) -> list[str]:
        return [str(paths.receipt(repo)) for repo, results in self.matrix.repos.items() if self._wanted(results)]

    def repo_results(self, wildcards: Any) -> list[str]:
        results = [ResultPaths(result.key) for result in self._wanted(self.matrix.repos[wildcards.repo])]
        return [str(path) for result in results for path in (result.manifest, result.verification)]

    def _announce(self) -> None:
        pins, lines = set(), []
        for name in self.matrix.models:
            if isinstance(found := self.resolver.model(name), Found):
                addresses = (found.model.source, found.model.tokenizer, found.model.base)
                pins |= {describe_pin(address) for address in addresses if address and address.commit}
            elif found.is_unfinished:
                lines.append(f"{name}: left for the next run, as it seems to be still being written ({found.reason})")
        if pins:
            lines += [*sorted(pins), "To move to the newest commits, run `ckptflow update` in the working directory."]
        if lines and self._workflow.is_main_process:
            print(*lines, sep="\n", file=sys.stderr)

    # Parameters. Snakemake does not track those that take `output`, which is right for these: whatever shapes a stage's
    # output is in that output's path already, and a mere change of place must rebuild nothing.

    def command(self, stage: str) -> Callable[[Any, Any], str]:
        arguments: Callable[[Any], str] = {
            "download": self._download_arguments,
            "load": lambda wildcards: commands.load(self.matrix.models[wildcards.model]),
            "remap": lambda wildcards: commands.remap(self.matrix.results[_key(wildcards)]),
            "verify": lambda wildcards: commands.verify(self.matrix.models[wildcards.model], wildcards.level),
            "publish": lambda wildcards: commands.publish(self.matrix.models[wildcards.model]),
        }.get(stage, lambda wildcards: "")
        return lambda wildcards, output: f"{commands.script(stage, self._in_conda)} {arguments(wildcards)}".rstrip()

    def _download_arguments(self, wildcards: Any) -> str:
        found = self.resolver.model(wildcards.model)
        return commands.download(found.model if isinstance(found, Found) else self.matrix.models[wildcards.model])

    def why_unavailable(self, wildcards: Any) -> str:
        found = self.resolver.model(wildcards.model)
        return found.reason if isinstance(found, Unavailable) else ""

    def leftovers(self, wildcards: Any) -> list[str]:
        return self.resolver.leftovers

    @property
    def reported_keys(self) -> list[str]:
        return sorted({*self.result_keys, *self.resolver.retired})

    def reported_results(self, wildcards: Any) -> list[str]:
        return self.reported_keys

    def report_recipe(self, wildcards: Any) -> str:
        """The report of a failed run is written by a handler, and must be replaced by the next run that succeeds."""
        code = [(Path(__file__).parent / name).read_bytes() for name in ("report.py", "charts.py", "report.html")]
        return digest(code, paths.LAST_FAILURE.exists() and paths.LAST_FAILURE.stat().st_mtime_ns)

    def upload_arguments(self, wildcards: Any) -> str:
        return commands.upload(self._wanted(self.matrix.repos[wildcards.repo]), self.matrix.models)

    def hub(self, wildcards: Any) -> str:
        """A digest, since the address may hold a password."""
        return new_digest(os.environ.get("HF_ENDPOINT", "").encode()).hexdigest()


def _check_report_is_ours() -> None:
    report, is_first_run = paths.REPORT, not paths.BUILDS.exists()
    if is_first_run and report.exists() and b"<title>ckptflow report" not in report.read_bytes():
        raise InputError(f"{report.absolute()}: ckptflow did not write it, and would replace it; move it away")
