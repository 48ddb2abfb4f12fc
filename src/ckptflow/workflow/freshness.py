"""Decides, before Snakemake does, which records no longer tell the truth, and removes them.

Snakemake alone would miss an edited result, and call an old one current once its own metadata is lost.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from ckptflow.checkpoint import Source
from ckptflow.documents import read_record, to_json, write_record
from ckptflow.errors import InputError
from ckptflow.manifest import MANIFEST, Manifest
from ckptflow.settings import LEVELS
from ckptflow.sources.memo import identify_all
from ckptflow.stages.publish import discard, exclusive
from ckptflow.workflow.builds import Saved
from ckptflow.workflow.places import DIGESTS, ModelPlaces, ResultPlaces, staging_root

_RECIPE = "recipe.json"
T = TypeVar("T")


class _ModelRecipe(msgspec.Struct, frozen=True):
    recipe: str = ""
    visit: int = 0  # counts the times that the same content had to be looked for again


class _ResultRecipe(msgspec.Struct, frozen=True):
    build: str = ""
    check: str = ""


class Freshness(NamedTuple):
    is_saved: bool
    is_verified: bool


def _holds(folder: Path, manifest: Manifest) -> bool:
    try:
        written = (folder / MANIFEST).read_bytes()
        if not any(written == to_json(replace(manifest, verification=level)) for level in LEVELS):
            return False
        return identify_all({name: str(folder / name) for name in manifest.files}, DIGESTS, 1) == manifest.files
    except (OSError, InputError):
        return False


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return read_record(path, kind)
    except (FileNotFoundError, InputError):
        return None


def result_freshness(places: ResultPlaces, build: str, check: str) -> Freshness:
    known, saved = _read(places.file(_RECIPE), _ResultRecipe), _read(places.saved, Saved)
    if not known or not saved or known.build != build:
        return Freshness(False, False)
    is_staged = places.staged.exists()
    is_saved = _holds(places.staged if is_staged else places.folder, saved.manifest)
    return Freshness(is_saved, is_saved and not is_staged and known.check == check and places.verified.exists())


def settle_result(places: ResultPlaces, build: str, check: str, freshness: Freshness) -> None:
    """Records go before the recipe changes, so that a kill in between cannot leave them under the new one."""
    if freshness.is_verified:
        return
    places.verified.unlink(missing_ok=True)
    if not freshness.is_saved:
        places.saved.unlink(missing_ok=True)
        places.plan.unlink(missing_ok=True)
    write_record(places.file(_RECIPE), _ResultRecipe(build, check))


def model_visit(places: ModelPlaces, *, is_needed: bool) -> int:
    """Goes up, so that `download` runs again, when files that are needed have left a cache."""
    known = _read(places.file(_RECIPE), _ModelRecipe) or _ModelRecipe()
    source = _read(places.source, Source) if is_needed else None
    return known.visit + bool(source and not all(path.exists() for path in source.checkpoint.paths))


def settle_model(places: ModelPlaces, recipe: str, visit: int) -> None:
    known = _read(places.file(_RECIPE), _ModelRecipe) or _ModelRecipe()
    if known.recipe != recipe:
        for record in (places.source, places.index, places.size):
            record.unlink(missing_ok=True)
    if known != _ModelRecipe(recipe, visit):
        write_record(places.file(_RECIPE), _ModelRecipe(recipe, visit))


def clear_staging(keep: set[str]) -> None:
    """Removes what killed runs left behind, even of results that the config no longer lists."""
    root = staging_root()
    for key in {path.relative_to(root).as_posix().removesuffix(".previous") for path in root.glob("*/*/*")} - keep:
        places = ResultPlaces(key)
        with suppress(BlockingIOError), exclusive(places.file("lock"), wait=False):  # or a job is still writing there
            discard(places.staged, places.folder)
