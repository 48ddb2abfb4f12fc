"""Stage 4: run the plan into a new folder, and describe the folder in its manifest."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckptflow.engine.run import run
from ckptflow.errors import InputError, ResourceError, own_errors, some
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.checkpoint import Checkpoint, Copy, Origin, Source
from ckptflow.records.documents import write_record
from ckptflow.records.manifest import MANIFEST, SCHEMA_VERSION, Manifest, portable, tool_versions
from ckptflow.sources.folders import own_files
from ckptflow.sources.memo import identifying


def _bytes_needed(plan: Plan) -> int:
    small = (Path(file.path).stat().st_size if isinstance(file, Copy) else len(file) for file in plan.files.values())
    headers = sum(2 * len(msgspec.json.encode(file.metadata)) + 512 * len(file.tensors) for file in plan.weights)
    return plan.weight_bytes + sum(small) + headers


@contextmanager
def _digesting(source: Source, memo: Path | None) -> Iterator[Callable[[], Origin]]:
    """Digests the source while it is converted: it leaves the disk once, and the manifest names the bytes read."""
    origin, checkpoint = source.origin, source.checkpoint
    files = {} if origin.commit else own_files(checkpoint, source.tokenizer_origin is not None)

    def confirmed() -> Origin:
        found = identities()
        if changed := [files[name] for name, identity in origin.files.items() if found[name] != identity]:
            raise InputError(f"{some(changed)}: changed since the run began; run again")
        return replace(origin, files=found)

    with identifying(files, memo, 1) as identities:
        yield confirmed


def _with_current_paths(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """A plan outlives a move of its source, which only the index follows."""
    paths = checkpoint.configs | checkpoint.tokenizer
    return replace(plan, files={n: Copy(paths[n]) if isinstance(f, Copy) else f for n, f in plan.files.items()})


@own_errors()
def save(
    index: Index,
    plan: Plan,
    folder: Path,
    threads: int = 1,
    progress: Callable[[int, int], object] = lambda done, total: None,
    memo: Path | None = None,
) -> None:
    """`folder` must not exist yet, and is removed on any failure. `progress` gets the bytes written and in all."""
    plan = _with_current_paths(plan, index.source.checkpoint)
    written, total = 0, plan.weight_bytes

    def count(size: int) -> None:
        nonlocal written
        progress(written := written + size, total)

    folder.parent.mkdir(parents=True, exist_ok=True)
    needed, free = _bytes_needed(plan), shutil.disk_usage(folder.parent).free
    if needed > free:
        raise ResourceError(f"{folder.parent}: not enough disk space: {needed:,} bytes needed, {free:,} free")
    folder.mkdir()
    try:
        with _digesting(index.source, memo) as confirmed_origin:
            files = run(plan, index.model.stored, folder, threads, count)
            origin = confirmed_origin()
        manifest = Manifest(
            schema_version=SCHEMA_VERSION,
            source=origin,
            tokenizer_source=index.source.tokenizer_origin,
            target=portable(plan.target),
            overrides=index.overrides,
            model=index.model.summary,
            tools=tool_versions(plan.target),
            files=files,
            notes=plan.notes,
        )
        write_record(folder / MANIFEST, manifest)
    except BaseException as error:
        shutil.rmtree(folder)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ResourceError(
                f"{folder.parent}: the disk is full ({error.strerror}); {needed:,} bytes are needed. "
                "The partial files were removed"
            ) from error
        raise
