"""Stage 4: run the plan into a new folder, and describe the folder in its manifest."""

import errno
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckptflow.checkpoint import Copy
from ckptflow.documents import write_record
from ckptflow.engine.run import run
from ckptflow.errors import ResourceError, own_errors
from ckptflow.manifest import MANIFEST, SCHEMA_VERSION, Manifest
from ckptflow.plan.records import Index, Plan
from ckptflow.sources.folders import own_files
from ckptflow.sources.memo import identifying
from ckptflow.version import __version__


def _bytes_needed(plan: Plan) -> int:
    small = (Path(file.path).stat().st_size if isinstance(file, Copy) else len(file) for file in plan.files.values())
    headers = sum(2 * len(msgspec.json.encode(file.metadata)) + 512 * len(file.tensors) for file in plan.weights)
    return plan.weight_bytes + sum(small) + headers


def _tools(plan: Plan) -> dict[str, str]:
    """Only the libraries whose version can change a byte."""
    tools = {"ckptflow": __version__}
    if plan.target.format == "gguf":
        from importlib.metadata import version

        tools["gguf"] = version("gguf")
    return tools


@own_errors()
def save(
    index: Index,
    plan: Plan,
    folder: Path,
    threads: int = 1,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> None:
    """`folder` must not exist yet, and is removed on any failure. `progress` gets the bytes written and in all."""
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
        # A source that `download` has not digested is digested meanwhile, so that it leaves the disk only once.
        origin, replaced = index.source.origin, index.source.tokenizer_origin is not None
        undigested = {} if origin.commit or origin.files else own_files(index.source.checkpoint, replaced)
        with identifying(undigested, None, 1) as identities:
            files = run(plan, index.model.stored, folder, threads, count)
            origin = replace(origin, files=origin.files or identities())
        manifest = Manifest(
            schema_version=SCHEMA_VERSION,
            source=origin,
            tokenizer_source=index.source.tokenizer_origin,
            target=plan.target,
            overrides=index.overrides,
            model=msgspec.to_builtins(index.model.hyper),
            tools=_tools(plan),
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
