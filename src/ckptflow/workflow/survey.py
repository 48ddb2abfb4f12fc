"""What a run finds before its first job: the sources' pins and content, and which results are out of date."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import CkptflowError, InputError, ResourceError, own_errors
from ckptflow.sources import pin
from ckptflow.system.locks import exclusive
from ckptflow.workflow import freshness, places, recipes
from ckptflow.workflow.home import LOCK_FILE
from ckptflow.workflow.matrix import Matrix, Model
from ckptflow.workflow.places import ResultPlaces

_STALE = " (out of date)"


class Recipe(NamedTuple):
    build: str
    check: str


@cache  # one process may read the Snakefile more than once; the lock lasts as long as the cache
def take_over(directory: Path) -> ExitStack:
    held = ExitStack()
    try:
        held.enter_context(exclusive(directory / places.RUN_LOCK, wait=False))
    except BlockingIOError:
        raise ResourceError(f"{directory}: another run is working here; wait for it to end") from None
    is_first_run = not places.BUILDS.exists()
    if is_first_run and places.REPORT.exists() and b"<title>ckptflow report" not in places.REPORT.read_bytes():
        raise InputError(f"{places.REPORT.absolute()}: ckptflow did not write it, and would replace it; move it away")
    return held


def _check_is_settled(model: Model, rebuilt: set[Path]) -> None:
    for address in (model.source, model.tokenizer):
        path = address and address.kind == "local" and Path(address.location).resolve()
        if path and not rebuilt.isdisjoint((path, *path.parents)):
            raise InputError(f"{address}: is a result that this run rebuilds; run again to convert the new one")


class Survey:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.models = dict(matrix.models)  # pinned, where that worked
        self.model_recipes: dict[str, str] = {}  # only of those whose source can be read
        self.unavailable: dict[str, str] = {}  # the others, with the reason
        for name, model in matrix.models.items():
            with self._on_its_own(name):
                source, tokenizer = pin(model.source, LOCK_FILE), model.tokenizer and pin(model.tokenizer, LOCK_FILE)
                self.models[name] = model._replace(source=source, tokenizer=tokenizer)
                self.model_recipes[name] = recipes.model_recipe(self.models[name])
        self.recipes: dict[str, Recipe] = {}
        for key, result in matrix.results.items():
            build = recipes.build_recipe(self.model_recipes.get(result.model, "null"), result.target)
            self.recipes[key] = Recipe(build, recipes.check_recipe(build, matrix.level))

    @contextmanager
    def _on_its_own(self, model: str) -> Iterator[None]:
        """A source that cannot be read fails as a job of its own, so that it does not stop the others."""
        try:
            with own_errors():
                yield
        except CkptflowError as error:
            self.unavailable[model] = str(error)

    def _freshness(self) -> dict[str, freshness.Freshness]:
        return {
            key: freshness.result_freshness(ResultPlaces(key), *self.recipes[key], self._matrix.level)
            for key, result in self._matrix.results.items()
            if result.model in self.model_recipes
        }

    def mark_stale(self) -> None:
        """For a dry run, which removes no record and so shows Snakemake changed parameters instead."""
        for key, (is_saved, is_verified) in self._freshness().items():
            build, check = self.recipes[key]
            self.recipes[key] = Recipe(build + _STALE * (not is_saved), check + _STALE * (not is_verified))

    def remove_stale(self) -> None:
        found = self._freshness()
        for key, state in found.items():
            freshness.settle_result(ResultPlaces(key), *self.recipes[key], state)
        needed = {self._matrix.results[key].model for key, state in found.items() if not state.is_verified}
        rebuilt = {ResultPlaces(key).folder.resolve() for key, state in found.items() if not state.is_saved}
        for name, recipe in self.model_recipes.items():
            with self._on_its_own(name):
                _check_is_settled(self.models[name], rebuilt)
                freshness.settle_model(self.models[name], recipe, is_needed=name in needed)
        freshness.clear_staging(keep={key for key, state in found.items() if state.is_saved})
        if places.FAILED_MARK.exists():
            places.REPORT.unlink(missing_ok=True)
            places.FAILED_MARK.unlink()
