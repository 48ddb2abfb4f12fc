"""The Python API: the stage functions, one after another, in this process.

The stages are imported on use, so that `import ckptflow` and `ckptflow --help` stay quick.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict, Unpack, overload

from ckptflow.errors import own_errors

if TYPE_CHECKING:
    from ckptflow.records.checkpoint import Source
    from ckptflow.records.manifest import Manifest
    from ckptflow.records.settings import Target
    from ckptflow.stages.inspect import Inspection
    from ckptflow.verification.record import Record

Place = str | PathLike[str]
Progress = Callable[[int, int], object]  # how much is done, and how much there is in all


class Conversion(NamedTuple):
    folder: Path
    manifest: "Manifest"
    verification: "Record"
    usage: str  # the line of code that loads the result
    notes: Sequence[str] = ()  # on this call; those on the result are in its manifest


def _ignore(*_: object) -> None: ...


def _download(source: Place, tokenizer: Place | None, base: Place | None) -> "Source":
    from ckptflow.sources import parse_address
    from ckptflow.stages.download import download

    tokenizer_address, base_address = (parse_address(fspath(place)) if place else None for place in (tokenizer, base))
    return download(parse_address(fspath(source)), tokenizer_address, base=base_address, identify=False)


class _ConvertOptions(TypedDict, total=False):
    verify: str
    text: Place | None
    tokenizer: Place | None
    base: Place | None
    overrides: Mapping[str, object] | None
    max_shard_size: int | str | None
    imatrix: Place | None
    name: str | None
    card: Mapping[str, object] | None
    threads: int | None
    progress: Progress
    verify_progress: Progress
    on_result: Callable[[Conversion], object]


@overload
def convert(
    source: Place, to: str, output: Place, *, dtype: str = ..., **options: Unpack[_ConvertOptions]
) -> Conversion: ...
@overload
def convert(
    source: Place, to: str, output: Place, *, dtype: list[str] | tuple[str, ...], **options: Unpack[_ConvertOptions]
) -> list[Conversion]: ...
@own_errors()
def convert(
    source: Place,
    to: str,
    output: Place,
    *,
    dtype: str | Sequence[str] = "native",
    verify: str = "full",
    text: Place | None = None,
    tokenizer: Place | None = None,
    base: Place | None = None,
    overrides: Mapping[str, object] | None = None,
    max_shard_size: int | str | None = None,
    imatrix: Place | None = None,
    name: str | None = None,
    card: Mapping[str, object] | None = None,
    threads: int | None = None,
    progress: Progress = _ignore,
    verify_progress: Progress = _ignore,
    on_result: Callable[[Conversion], object] = _ignore,
) -> Conversion | list[Conversion]:
    """Convert `source` into the folder `output`, which appears only once it is whole and verified.

    Given a list of dtypes, it makes one result for each, in `output/<dtype>`, and returns a list.
    """
    from ckptflow.formats import FORMATS
    from ckptflow.stages import destination, options
    from ckptflow.stages.convert import convert_into
    from ckptflow.system.machine import usable_threads

    dtypes, is_list = options.parse_dtypes(dtype)
    targets = [options.parse_target(to, one, max_shard_size, imatrix=imatrix, name=name, card=card) for one in dtypes]
    level, settings = options.parse_level(verify), options.parse_overrides(overrides or {})
    options.parse_file(imatrix, "the imatrix")
    text_file = options.parse_text(text, level)
    places = destination.places(fspath(output), targets, by_dtype=is_list)
    folders = {target: options.parse_path(place) for target, place in places.items()}
    results = []

    def published(target: "Target", manifest: "Manifest", record: "Record", notes: list[str]) -> None:
        usage = FORMATS[target.format].usage(places[target], manifest)
        unused = options.unused_notes(target, imatrix=imatrix, name=name, card=card)
        results.append(Conversion(folders[target], manifest, record, usage, [*unused, *notes]))
        on_result(results[-1])

    convert_into(
        folders,
        _download(source, tokenizer, base),
        settings,
        level=level,
        text=text_file,
        threads=usable_threads(threads),
        progress=progress,
        verify_progress=verify_progress,
        published=published,
    )
    return results if is_list else results[0]


@own_errors()
def inspect(
    source: Place,
    *,
    tokenizer: Place | None = None,
    base: Place | None = None,
    overrides: Mapping[str, object] | None = None,
) -> "Inspection":
    """What `source` is and which formats can hold it, from its headers alone."""
    from ckptflow.stages.inspect import inspect_source
    from ckptflow.stages.options import parse_overrides

    settings = parse_overrides(overrides or {})
    return inspect_source(_download(source, tokenizer, base), settings)


@own_errors()
def verify(
    source: Place,
    converted: Place,
    *,
    tokenizer: Place | None = None,
    base: Place | None = None,
    overrides: Mapping[str, object] | None = None,
    text: Place | None = None,
    threads: int | None = None,
    progress: Progress = _ignore,
) -> "Record":
    """Check any converted folder or file against its source. A difference is returned, with `passed` false."""
    from ckptflow.sources import parse_address
    from ckptflow.stages.download import files_of
    from ckptflow.stages.load import load
    from ckptflow.stages.options import parse_overrides, parse_text
    from ckptflow.stages.verify import verify_foreign
    from ckptflow.system.machine import usable_threads
    from ckptflow.system.stamps import Watch

    settings, text_file = parse_overrides(overrides or {}), parse_text(text, "full")
    found, result = _download(source, tokenizer, base), files_of(parse_address(fspath(converted)))
    watch = Watch([*found.checkpoint.paths, *result.paths])
    record = verify_foreign(load(found, settings), result, usable_threads(threads), text=text_file, progress=progress)
    watch.confirm()
    return record
