"""Decides, before Snakemake does, which records no longer tell the truth, and removes them.

Snakemake alone would miss an edited result, and call an old one current once its own metadata is lost.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Source
from ckptflow.records.documents import read_record, to_json, write_record
from ckptflow.records.manifest import MANIFEST, Manifest
from ckptflow.records.settings import LEVELS, Level
from ckptflow.sources.memo import identify_all
from ckptflow.stages.publish import ASIDE, discard
from ckptflow.system.locks import exclusive
from ckptflow.workflow.builds import Saved
from ckptflow.workflow.matrix import Model
from ckptflow.workflow.places import DIGESTS, ModelPlaces, ResultPlaces, staging_root

_RECIPE = "recipe.json"
T = TypeVar("T")


class _ModelRecipe(msgspec.Struct, frozen=True):
    recipe: str
    addresses: str  # no part of the recipe: a source that only moves rebuilds nothing


class _ResultRecipe(msgspec.Struct, frozen=True):
    build: str
    check: str


class Freshness(NamedTuple):
    is_saved: bool
    is_verified: bool


def _level_held(folder: Path, manifest: Manifest) -> Level | None:
    """The level that the folder claims, if it is otherwise just what `manifest` describes."""
    try:
        written = (folder / MANIFEST).read_bytes()
        level = next((level for level in LEVELS if written == to_json(replace(manifest, verification=level))), None)
        files = {name: str(folder / name) for name in manifest.files}
        return level if level and identify_all(files, DIGESTS, 1) == manifest.files else None
    except (OSError, InputError):
        return None


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return read_record(path, kind)
    except (FileNotFoundError, InputError):
        return None


def result_freshness(places: ResultPlaces, build: str, check: str, level: Level) -> Freshness:
    known, saved = _read(places.file(_RECIPE), _ResultRecipe), _read(places.saved, Saved)
    if not known or not saved or known.build != build:
        return Freshness(False, False)
    is_staged = places.staged.exists()
    held = _level_held(places.staged if is_staged else places.folder, saved.manifest)
    return Freshness(bool(held), held == level and not is_staged and known.check == check and places.verified.exists())


def settle_result(places: ResultPlaces, build: str, check: str, freshness: Freshness) -> None:
    """Records go before the recipe changes, so that a kill in between cannot leave them under the new one."""
    if freshness.is_verified:
        return
    places.verified.unlink(missing_ok=True)
    if not freshness.is_saved:
        places.saved.unlink(missing_ok=True)
        places.plan.unlink(missing_ok=True)
    write_record(places.file(_RECIPE), _ResultRecipe(build, check))


def _find_again(model: Model, places: ModelPlaces) -> None:
    """Same content, new paths. The records keep their times, or Snakemake would rebuild all that follows them."""
    from ckptflow.stages.download import download
    from ckptflow.stages.load import load

    print(f"{model.name}: its files have moved or left the cache; finding them again", file=sys.stderr)
    source = download(model.source, model.tokenizer, memo=DIGESTS)
    for path, record in ((places.index, load(source, model.overrides)), (places.source, source)):
        if path.exists():
            written = path.stat()
            write_record(path, record)
            os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))


def settle_model(model: Model, recipe: str, *, is_needed: bool) -> None:
    places, current = ModelPlaces(model.name), _ModelRecipe(recipe, f"{model.source} {model.tokenizer}")
    known = _read(places.file(_RECIPE), _ModelRecipe)
    if not known or known.recipe != recipe:
        for record in (places.source, places.index, places.size):
            record.unlink(missing_ok=True)
    elif known == current and not is_needed:
        return
    elif (source := _read(places.source, Source)) and (
        known != current or not all(map(Path.exists, source.checkpoint.paths))
    ):
        _find_again(model, places)
    write_record(places.file(_RECIPE), current)


def clear_staging(keep: set[str]) -> None:
    """Removes what killed runs left behind, even of results that the config no longer lists."""
    root = staging_root()
    for key in {path.relative_to(root).as_posix().removesuffix(ASIDE) for path in root.glob("*/*/*")} - keep:
        places = ResultPlaces(key)
        with suppress(BlockingIOError), exclusive(places.file("lock"), wait=False):  # or a job is still writing there
            discard(places.staged, places.folder)
