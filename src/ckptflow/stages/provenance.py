"""Ties a manifest's digests to the bytes that were converted."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from ckptflow.errors import InputError, some
from ckptflow.records.checkpoint import Origin, Source
from ckptflow.records.digests import FileIdentity
from ckptflow.records.settings import Target
from ckptflow.sources.folders import files_by_origin
from ckptflow.sources.memo import identifying
from ckptflow.system.stamps import Watch

Digested = Callable[[], Source]  # waits for the digests, and raises if a file has changed


def _confirmed(origin: Origin, paths: dict[str, str], found: dict[str, FileIdentity]) -> Origin:
    identities = {name: found[path] for name, path in sorted(paths.items())}
    if changed := [paths[name] for name in paths if origin.files.get(name, identities[name]) != identities[name]]:
        raise InputError(f"{some(changed)}: changed since the run began; run again")
    return replace(origin, files=identities | origin.files)


@contextmanager
def digesting(source: Source, targets: Iterable[Target], memo: Path | None = None) -> Iterator[Digested]:
    """Digests the source while it is converted, so that it leaves the disk once.

    Whatever else fails inside, a source that has changed is reported as the cause.
    """
    watch = Watch([*source.checkpoint.paths, *(Path(target.imatrix) for target in targets if target.imatrix)])
    by_origin = files_by_origin(source)

    def digested() -> Source:
        found = identities()
        watch.confirm()
        return replace(source, **{key: _confirmed(getattr(source, key), by_origin[key], found) for key in by_origin})

    with identifying({path: path for paths in by_origin.values() for path in paths.values()}, memo, 1) as identities:
        try:
            yield digested
        except Exception:
            watch.confirm()
            raise
