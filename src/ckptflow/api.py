"""The Python API: the stage functions, one after another, in this process.

The stages are imported on use, so that `import ckptflow` and `ckptflow --help` stay quick.
"""

from collections.abc import Callable, Mapping
from os import PathLike, fspath
from os.path import expanduser, ismount
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.errors import InputError, own_errors

if TYPE_CHECKING:
    from ckptflow.records.checkpoint import Source
    from ckptflow.records.manifest import Manifest
    from ckptflow.stages.inspect import Inspection
    from ckptflow.verification.record import Record

Place = str | PathLike[str]
Progress = Callable[[int, int], object]  # bytes written so far, and in all


class Conversion(NamedTuple):
    folder: Path
    manifest: "Manifest"
    verification: "Record"
    usage: str  # the line of code that loads the result


def _download(source: Place, tokenizer: Place | None) -> "Source":
    from ckptflow.sources import parse_address
    from ckptflow.stages.download import download

    tokenizer_address = parse_address(fspath(tokenizer)) if tokenizer else None
    return download(parse_address(fspath(source)), tokenizer_address, identify=False)


def convert(
    source: Place,
    to: str,
    output: Place,
    *,
    dtype: str = "native",
    verify: str = "full",
    tokenizer: Place | None = None,
    overrides: Mapping[str, object] | None = None,
    max_shard_size: int | str | None = None,
    threads: int | None = None,
    progress: Progress = lambda done, total: None,
) -> Conversion:
    """Convert `source` into the folder `output`, which appears only once it is whole and verified."""
    from ckptflow.formats import FORMATS
    from ckptflow.records.manifest import read_manifest
    from ckptflow.stages import options, publish
    from ckptflow.stages.load import load
    from ckptflow.stages.remap import remap
    from ckptflow.stages.save import save
    from ckptflow.stages.verify import verify as verify_staged
    from ckptflow.system.machine import usable_threads

    target, level = options.parse_target(to, dtype, max_shard_size), options.parse_level(verify)
    settings, threads = options.parse_overrides(overrides or {}), usable_threads(threads)
    with own_errors():
        folder = Path(expanduser(output)).resolve()  # noqa: PTH111 - Path.expanduser raises on `~nobody`
        if Path.cwd().is_relative_to(folder) or ismount(folder):
            raise InputError(f"{folder}: is in use as a working folder or mount point; name a new folder inside it")
        found = _download(source, tokenizer)
        publish.check_replaceable(folder, found)
        index = load(found, settings)
        plan = remap(index, target)
        with publish.staging_beside(folder) as staged:
            save(index, plan, staged, threads, progress)
            record = verify_staged(index, plan, staged, level, threads)
            publish.publish(staged, folder, found)
        manifest = read_manifest(folder)
    return Conversion(folder, manifest, record, FORMATS[target.format].usage(fspath(output), manifest.model))


def inspect(
    source: Place, *, tokenizer: Place | None = None, overrides: Mapping[str, object] | None = None
) -> "Inspection":
    """What `source` is and which formats can hold it, from its headers alone."""
    from ckptflow.stages.inspect import inspect_source
    from ckptflow.stages.options import parse_overrides

    settings = parse_overrides(overrides or {})
    return inspect_source(_download(source, tokenizer), settings)


def verify(
    source: Place,
    converted: Place,
    *,
    tokenizer: Place | None = None,
    overrides: Mapping[str, object] | None = None,
    threads: int | None = None,
) -> "Record":
    """Check any converted folder or file against its source. A difference is returned, with `passed` false."""
    from ckptflow.sources import parse_address
    from ckptflow.stages.download import files_of
    from ckptflow.stages.load import load
    from ckptflow.stages.options import parse_overrides
    from ckptflow.stages.verify import verify_foreign
    from ckptflow.system.machine import usable_threads

    settings = parse_overrides(overrides or {})
    index = load(_download(source, tokenizer), settings)
    return verify_foreign(index, files_of(parse_address(fspath(converted))), usable_threads(threads))
