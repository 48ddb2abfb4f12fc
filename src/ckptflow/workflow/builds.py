"""`save` and `verify` as workflow jobs: the stage, and the records by which the next run knows what is there.

A result's files are no rule's output, since Snakemake deletes outputs before it rebuilds them.
"""

from pathlib import Path

import msgspec

from ckptflow.errors import ResourceError, VerificationError
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.documents import read_record, write_record
from ckptflow.records.manifest import MANIFEST, Manifest, read_manifest
from ckptflow.records.settings import Level
from ckptflow.sources.memo import remember
from ckptflow.stages.publish import check_replaceable, discard, publish, share_a_mount
from ckptflow.system.locks import exclusive
from ckptflow.system.machine import Usage, usage_so_far
from ckptflow.workflow.places import DIGESTS, ResultPlaces

VERIFY_USAGE = "verify-usage.json"
_OWNED = "owned.json"  # the names last published here, which may be restored even if they or the manifest were edited


class Saved(msgspec.Struct, frozen=True):
    manifest: Manifest
    usage: Usage


def _owned(places: ResultPlaces) -> list[str]:
    path = places.file(_OWNED)
    return read_record(path, list[str]) if path.exists() else []


def _remember(folder: Path, manifest: Manifest) -> None:
    for name, identity in manifest.files.items():
        remember(folder / name, identity, DIGESTS)


def save_result(index: Index, plan: Plan, places: ResultPlaces, threads: int) -> None:
    from ckptflow.stages.save import save

    with exclusive(places.file("lock"), wait=True):  # a job can outlive the Snakemake that started it
        discard(places.staged, places.folder)
        check_replaceable(places.folder, index.source, _owned(places))
        if not share_a_mount(places.staged, places.folder.parent):
            raise ResourceError(f"{places.folder}: is on another mount than results/; link results/ as a whole instead")
        save(index, plan, places.staged, threads, memo=DIGESTS)
        write_record(places.saved, Saved(read_manifest(places.staged), usage_so_far()))


def verify_result(index: Index, plan: Plan, places: ResultPlaces, level: Level, threads: int) -> None:
    """Verifies and publishes the staged folder. If there is none, only the level has changed: verifies in place."""
    from ckptflow.stages.verify import verify

    with exclusive(places.file("lock"), wait=True):
        manifest, is_new = read_record(places.saved, Saved).manifest, places.staged.exists()
        try:
            if not is_new and read_manifest(places.folder).files != manifest.files:
                raise VerificationError(f"{places.staged}: the new build has gone; run again")
            record = verify(index, plan, places.staged if is_new else places.folder, level, threads)
            if is_new:
                publish(places.staged, places.folder, index.source, _owned(places))
                write_record(places.file(_OWNED), sorted({*manifest.files, MANIFEST}))
                _remember(places.folder, manifest)
        finally:
            discard(places.staged, places.folder)
        write_record(places.file(VERIFY_USAGE), usage_so_far())
        write_record(places.verified, record)
