"""Works out which build each result needs, by comparing the config, the sources and the code with what is published.

It only looks. Snakemake then runs the jobs whose outputs are missing.
"""

from collections.abc import Callable, Collection
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import CkptflowError, InputError, ResourceError, own_errors
from ckptflow.records.checkpoint import Source
from ckptflow.sources import Address, inventory, pin, pin_base
from ckptflow.workflow import recipes, state, training_runs
from ckptflow.workflow.matrix import Matrix, Model
from ckptflow.workflow.paths import BUILDS, FORCED, RESULTS, BuildPaths, ResultPaths, SourcePaths, staging_root
from ckptflow.workflow.state import Published, Snapshot, digest


class Found(NamedTuple):
    """A model whose source can be read."""

    model: Model  # pinned
    snapshot: Snapshot
    paths: SourcePaths
    check_recipe: str


class Unavailable(NamedTuple):
    reason: str
    is_unfinished: bool = False  # a checkpoint that the trainer is still writing, which is no failure


class Resolver:
    def __init__(self, matrix: Matrix, lock: Callable[[], Path], forced: Callable[[str], Collection[str]]) -> None:
        """`lock` gives the file of pins, and `forced` the stages that must run again for a result's key."""
        self._matrix, self._lock, self._forced = matrix, lock, forced
        self.model, self.build, self._content = cache(self._model), cache(self._build), cache(self._read_content)
        self.outdated: set[str] = set()  # of the results asked for so far
        self._rebuilt: set[str] = set()
        self._resolving: set[str] = set()

    def _model(self, name: str) -> Found | Unavailable:
        if name not in self._matrix.models:
            return Unavailable(f"{self._matrix.runs[name]}: nothing matches; correct it, or wait for a checkpoint")
        model = self._matrix.models[name]
        self._resolving.add(name)
        try:
            with own_errors():
                return self._find(model)
        except CkptflowError as error:
            is_own_file = isinstance(error, InputError) and str(error).startswith(model.source.location)
            return Unavailable(str(error), is_unfinished=bool(model.run) and is_own_file)
        finally:
            self._resolving.remove(name)

    def _find(self, model: Model) -> Found:
        lock = self._lock()
        source, tokenizer = pin(model.source, lock), model.tokenizer and pin(model.tokenizer, lock)
        self._check_is_settled(model)
        model = model._replace(source=source, tokenizer=tokenizer, base=_base(source, model.base, lock))
        listed = inventory(source, tokenizer, base=model.base)
        snapshot = Snapshot.take(listed.facts, listed.files)
        paths = SourcePaths(model.name, recipes.source_recipe(snapshot, model.overrides))
        while _has_left_the_cache(model, paths):
            paths = paths._replace(source=digest(paths.source))
        if model.run and not paths.index_json.exists():
            inventory(source, tokenizer, base=model.base, whole=True)
            own_files = (path for path in snapshot.files.values() if path.startswith(source.location))
            training_runs.check_small_files(own_files, Path(source.location), self._before_newest.get(model.name))
        level = self._matrix.level
        return Found(model, snapshot, paths, recipes.check_recipe(level, model.text if level == "full" else None))

    @cached_property
    def _before_newest(self) -> dict[str, Path]:
        """For the newest checkpoint of each run, the one before it."""
        before = {}
        for run in self._matrix.runs:
            models = (model for model in self._matrix.models.values() if model.run == run)
            numbered = [model for model in models if training_runs.step(model.name, run) is not None]
            numbered.sort(key=lambda model: training_runs.step(model.name, run) or 0)
            if len(numbered) > 1 and len({model.name.rstrip("0123456789") for model in numbered}) == 1:
                before[numbered[-1].name] = Path(numbered[-2].source.location)
        return before

    def _check_is_settled(self, model: Model) -> None:
        for address in (model.source, model.tokenizer, model.base):
            if address and address.kind == "local":
                path, results = Path(address.location).resolve(), RESULTS.resolve()
                key = "/".join(path.relative_to(results).parts[:3]) if path.is_relative_to(results) else None
                if key in self._matrix.results and self._is_rebuilt(key):
                    raise InputError(f"{address}: is a result that this run rebuilds; run again to convert the new one")

    def _is_rebuilt(self, key: str) -> bool:
        if self._matrix.results[key].model in self._resolving:  # it would be made of itself
            return True
        return self.build(key) is not None and key in self._rebuilt

    def _read_content(self, name: str) -> state.Content | None:
        found = self.model(name)
        try:
            return found.snapshot.content() if isinstance(found, Found) else None
        except (OSError, InputError):  # it is changing, which the jobs will report
            return None

    def _is_made_of(self, published: Published, found: Found) -> bool:
        """The source is read only if it was touched or moved, and still has the same size."""
        content = published.written.content
        if published.build.source == found.paths.source:
            return True
        return content.size == found.snapshot.size and content == self._content(found.model.name)

    def _build(self, key: str) -> BuildPaths | None:
        """None if the model is unavailable."""
        result = self._matrix.results[key]
        found = self.model(result.model)
        if not isinstance(found, Found):
            return None
        recipe, forced = recipes.result_recipe(found.model.overrides, result.target), self._forced(key)
        published = state.read_published(ResultPaths(key))
        old = published.build if published else BuildPaths(key, "", "", "")
        is_saved = (
            published is not None
            and old.recipe == recipe
            and "save" not in forced
            and published.is_intact()
            and self._is_made_of(published, found)
        )
        if is_saved and old.check_recipe == found.check_recipe and "verify" not in forced:
            return old
        self.outdated.add(key)
        if not is_saved:
            self._rebuilt.add(key)
        check = f"{found.check_recipe}-{digest(old.check)[:8]}{FORCED * ('verify' in forced)}"
        if is_saved and old.source == found.paths.source:
            return old._replace(check=check)
        return BuildPaths(
            key, found.paths.source, recipe, f"{digest(old.build)[:8]}{FORCED * ('save' in forced)}", check
        )

    def is_unfinished(self, model: str) -> bool:
        found = self.model(model)
        return isinstance(found, Unavailable) and found.is_unfinished

    @cached_property
    def retired(self) -> dict[str, str]:
        """The results of checkpoints that have been deleted, or are being, each with its run."""
        keys: dict[str, str] = {}
        for run in self._matrix.runs:
            for folder in BUILDS.glob(f"{run}-*"):
                if folder.name not in self._matrix.models or self.is_unfinished(folder.name):
                    found = (published for published in state.published_under(folder, "*/*") if published.run == run)
                    keys |= {each.build.key: run for each in found if each.build.result.manifest.exists()}
        return dict(sorted(keys.items()))

    @cached_property
    def leftovers(self) -> list[str]:
        """The results for which a killed run staged something that no job of this run will take up."""
        root = staging_root()
        keys = {f"{path.parent.relative_to(root)}/{path.name.partition('.')[0]}" for path in root.glob("*/*/*")}
        return sorted(
            key for key in keys if not (key in self._matrix.results and self.build(key) and key in self.outdated)
        )


def _base(source: Address, base: Address | None, lock: Path) -> Address | None:
    """Waiting for the trainer cures an adapter's config that cannot be read, but not a base that cannot be found."""
    try:
        return pin_base(source, base, lock)
    except InputError as error:
        if str(error).startswith(f"{source}: "):
            raise ResourceError(str(error)) from error
        raise


def _has_left_the_cache(model: Model, paths: SourcePaths) -> bool:
    """Whether files that an earlier run downloaded have since been removed."""
    if all(address.kind == "local" for address in (model.source, model.tokenizer, model.base) if address):
        return False
    source = state.read_if_valid(paths.source_json, Source)
    return source is not None and not all(map(Path.exists, source.checkpoint.paths))
