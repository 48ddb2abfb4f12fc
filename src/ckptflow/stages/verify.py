"""Stage 5: prove a converted model right."""

import filecmp
import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError, RefusalError, VerificationError, own_errors, some
from ckptflow.formats import FORMATS
from ckptflow.formats.locate import locate
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.plan.precision import values_by_dtype
from ckptflow.records.checkpoint import Checkpoint, Copy
from ckptflow.records.documents import read_mapping, write_record
from ckptflow.records.manifest import MANIFEST, read_manifest
from ckptflow.records.settings import Level, Target
from ckptflow.sources.local_files import LocalFolder
from ckptflow.sources.memo import identifying
from ckptflow.stages.remap import plan_weights
from ckptflow.verification.errors import UnreadableResultError
from ckptflow.verification.record import Record, failure

Progress = Callable[[int, int], object]  # work done so far, and in all
_READ_BYTES = 16 << 20  # large, because each read waits its turn at the interpreter, which an import keeps busy


def warm_up(index: Index) -> None:
    """Import what the level `full` needs for this model. It takes seconds, which can pass while `save` runs."""
    import_module("ckptflow.verification.checks")
    import_module("ckptflow.verification.full")
    from ckptflow.verification.hf_config import class_names
    from ckptflow.verification.network.building import model_class

    if class_names(model_type := index.model.architecture or json.loads(index.model.hf_config).get("model_type")):
        model_class(model_type)


def _lost_files(index: Index, plan: Plan, folder: Path) -> list[str]:
    """The files beside the weights that did not arrive as the plan has them."""

    def has_arrived(name: str, file: bytes | Copy) -> bool:
        if not (folder / name).is_file():
            return False
        if isinstance(file, Copy):
            return filecmp.cmp(file.path, folder / name, shallow=False)
        return (folder / name).read_bytes() == file

    files = plan.with_current_paths(index.source.checkpoint).files
    return [name for name, file in files.items() if not has_arrived(name, file)]


def _check(
    index: Index,
    plan: Plan,
    folder: Path,
    level: Level,
    threads: int,
    text: Path | None,
    cache: Path | None,
    progress: Progress,
    await_warm_up: Callable[[], object],
) -> Record:
    if level == "none":
        return Record(True, level, "not verified")
    files = read_manifest(folder).files
    # Digesting starts first: it brings the files from the disk while torch is being imported.
    present = {name: str(folder / name) for name in files if (folder / name).exists()}
    with identifying(present, None, 1, _READ_BYTES) as identities:
        await_warm_up()
        from ckptflow.verification.checks import run_checks
        from ckptflow.verification.pair import Request

        try:
            result = locate(LocalFolder(folder), None)
        except InputError as error:
            return failure(level, str(error))
        try:
            record = run_checks(Request(index, plan, result, False, threads, text, cache, progress), level)
        except UnreadableResultError as error:
            return failure(level, str(error))
        if not record.passed:
            return record
        changed = sorted({*dict(files.items() - identities().items()), *_lost_files(index, plan, folder)})
    return failure(level, f"{some(changed)}: missing, or not on disk as it was planned") if changed else record


@own_errors()
def verify(
    index: Index,
    plan: Plan,
    folder: Path,
    level: Level,
    threads: int = 1,
    *,
    text: Path | None = None,
    cache: Path | None = None,
    progress: Progress = lambda done, total: None,
    await_warm_up: Callable[[], object] = lambda: None,
) -> Record:
    """Check the folder that `save` made of `plan`, and record in it the level that it has passed. Raises if none.

    Drift is measured on the file `text`. The results of one source share its forward pass through the file `cache`.
    `await_warm_up` waits for a `warm_up` on another thread, since two threads must not import torch at once.
    """
    record = _check(index, plan, folder, level, threads, text, cache, progress, await_warm_up)
    manifest = read_manifest(folder)
    if manifest.verification != (passed := level if record.passed else "none"):
        write_record(folder / MANIFEST, replace(manifest, verification=passed))
    if not record.passed:
        raise VerificationError(
            f"{index.source.checkpoint.place} as {plan.target.format}: verification {record.verdict}"
        )
    return record


def _target_of(index: Index, converted: Checkpoint) -> Target:
    """Each tensor is compared in the dtype that it has, so a plan's dtype matters only to lit-llama's eps."""
    from ckptflow.verification.hf_config import QUANTISATION_KEYS

    if converted.format == "lit-llama":
        dtype = values_by_dtype(read_state_dict(converted.place).values()).most_common(1)[0][0]
        return Target("lit-llama", dtype if dtype in ("float16", "bfloat16") else "float32")
    if converted.format == "hf":
        config, packed = read_mapping(Path(converted.configs["config.json"])), index.model.packed
        if packed and all(config.get(key) == json.loads(packed.config).get(key) for key in QUANTISATION_KEYS):
            return Target("hf", "native")
        if (model_type := config.get("model_type")) != index.model.architecture and model_type in list(FORMATS):
            return Target(model_type, "float32")  # one of two architectures that can hold each other's models
    return Target(converted.format, "float32")


@own_errors()
def verify_foreign(
    index: Index,
    converted: Checkpoint,
    threads: int = 1,
    *,
    text: Path | None = None,
    progress: Progress = lambda done, total: None,
) -> Record:
    """Check any converted model, trusting no manifest. A difference is returned, not raised."""
    from ckptflow.verification.checks import run_checks
    from ckptflow.verification.pair import Request

    try:
        plan = plan_weights(index, _target_of(index, converted))
    except RefusalError as error:
        return failure("full", str(error))
    return run_checks(Request(index, plan, converted, True, threads, text, None, progress), "full")
