"""Stage 5: prove a converted model right."""

from pathlib import Path

from msgspec.structs import replace

from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError, RefusalError, VerificationError, own_errors, some
from ckptflow.formats.locate import locate
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.plan.precision import values_by_dtype
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping, write_record
from ckptflow.records.manifest import MANIFEST, read_manifest
from ckptflow.records.settings import Level, Target
from ckptflow.sources.local_files import LocalFolder
from ckptflow.sources.memo import identifying
from ckptflow.stages.remap import plan_weights
from ckptflow.verification.record import Record, failed


def _check(index: Index, plan: Plan, folder: Path, level: Level, threads: int) -> Record:
    if level == "none":
        return Record(True, level, "not verified")
    files = read_manifest(folder).files
    # Digesting starts first: it brings the files from the disk while torch is being imported.
    with identifying({name: str(folder / name) for name in files if (folder / name).exists()}, None, 1) as identities:
        from ckptflow.verification.checks import run_checks

        try:
            record = run_checks(index, plan, locate(LocalFolder(folder), None), level, threads, is_ours=True)
            if record.passed and (changed := dict(files.items() - identities().items())):
                raise InputError(f"{some(sorted(changed))}: not on disk as it was written")
        except InputError as error:  # an unreadable file, though `load` has read the source and we wrote the rest
            return Record(False, level, failed([str(error)]), [str(error)])
    return record


@own_errors()
def verify(index: Index, plan: Plan, folder: Path, level: Level, threads: int = 1) -> Record:
    """Check the folder that `save` made of `plan`, and record in it the level that it has passed. Raises if none."""
    record, manifest = _check(index, plan, folder, level, threads), read_manifest(folder)
    if manifest.verification != (passed := level if record.passed else "none"):
        write_record(folder / MANIFEST, replace(manifest, verification=passed))
    if not record.passed:
        raise VerificationError(
            f"{index.source.checkpoint.place} as {plan.target.format}: verification {record.verdict}"
        )
    return record


def _target_of(index: Index, converted: Checkpoint) -> Target:
    """Each tensor is compared in the dtype that it has, so a plan's dtype matters only to lit-llama's eps."""
    if converted.format == "lit-llama":
        dtype = values_by_dtype(read_state_dict(converted.place).values()).most_common(1)[0][0]
        return Target("lit-llama", dtype if dtype in ("float16", "bfloat16") else "float32")
    if converted.format == "hf" and index.model.architecture in ("gptj", "codegen"):
        model_type = read_mapping(Path(converted.configs["config.json"])).get("model_type")
        return Target("codegen" if model_type == "codegen" else "gptj", "float32")
    return Target(converted.format, "float32")


@own_errors()
def verify_foreign(index: Index, converted: Checkpoint, threads: int = 1) -> Record:
    """Check any converted model, trusting no manifest. A difference is returned, not raised."""
    from ckptflow.verification.checks import run_checks

    try:
        plan = plan_weights(index, _target_of(index, converted))
    except RefusalError as error:
        return Record(False, "full", failed([str(error)]), [str(error)])
    return run_checks(index, plan, converted, "full", threads, is_ours=False)
