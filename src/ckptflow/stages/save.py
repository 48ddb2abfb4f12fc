"""Stage 4: run the plan into a new folder, and describe the folder in its manifest."""

import errno
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import msgspec

from ckptflow.engine.run import run
from ckptflow.errors import ResourceError, own_errors
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.checkpoint import Copy
from ckptflow.records.documents import write_record
from ckptflow.records.manifest import MANIFEST, SCHEMA_VERSION, Manifest, portable, sealed, tool_versions
from ckptflow.records.privacy import without_paths, without_private
from ckptflow.stages.provenance import Digested, digesting
from ckptflow.system.folders import remove_tree


def _bytes_needed(plan: Plan) -> int:
    small = (Path(file.path).stat().st_size if isinstance(file, Copy) else len(file) for file in plan.files.values())
    headers = sum(2 * len(msgspec.json.encode(file.metadata)) + 512 * len(file.tensors) for file in plan.weights)
    return plan.weight_bytes + sum(small) + headers


@own_errors()
def save(
    index: Index,
    plan: Plan,
    folder: Path,
    threads: int = 1,
    progress: Callable[[int, int], object] = lambda done, total: None,
    memo: Path | None = None,
    digested: Digested | None = None,
) -> None:
    """`folder` must not exist yet, and is removed on any failure. `progress` gets the bytes written and in all.

    A caller that is digesting the source already, for this result and others, passes `digested`.
    """
    plan = plan.with_current_paths(index.source.checkpoint)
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
        with nullcontext(digested) if digested else digesting(index.source, [plan.target], memo) as confirmed:
            files = run(plan, index.model.stored, folder, threads, count)
            target, source = portable(plan.target), confirmed()
        manifest = Manifest(
            schema_version=SCHEMA_VERSION,
            source=source.origin,
            tokenizer_source=source.tokenizer_origin,
            base_source=source.base_origin,
            target=target,
            overrides=index.overrides,
            model=without_private(index.model.summary) | ({"pools": True} if plan.pools else {}),
            tools=tool_versions(plan.target),
            files=files,
            notes=[without_paths(note) for note in plan.notes],
        )
        write_record(folder / MANIFEST, sealed(manifest))
    except BaseException as error:
        remove_tree(folder)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ResourceError(
                f"{folder.parent}: the disk is full ({error.strerror}); {needed:,} bytes are needed. "
                "The partial files were removed"
            ) from error
        raise
