"""A verified result under the names that it takes in a repo."""

from pathlib import Path

import msgspec

from ckptflow.errors import InputError, RefusalError, some
from ckptflow.formats.gguf import files as gguf
from ckptflow.records.documents import read_record
from ckptflow.records.manifest import MANIFEST, Manifest, read_manifest
from ckptflow.sources.memo import identify_all
from ckptflow.verification.record import Record

HASHING_THREADS = 4


class Outgoing(msgspec.Struct, frozen=True):
    manifest_name: str
    manifest: Manifest  # lists the files by their names in the repo
    paths: dict[str, Path]  # name in the repo -> local file
    record: Record


def read_result(folder: Path, record_path: Path, name: str) -> Outgoing:
    """Refuses a result that has not passed verification, or has changed since."""
    manifest, record = read_manifest(folder), read_record(record_path, Record)
    if not record.passed:
        raise RefusalError(f"{folder}: failed verification, so it is not uploaded")
    if "none" in (record.level, manifest.verification):
        raise RefusalError(f"{folder}: not verified, so it is not uploaded; set `verify` to full or tensors")
    present = {file: str(folder / file) for file in manifest.files if (folder / file).is_file()}
    found = identify_all(present, None, HASHING_THREADS)
    if changed := [file for file, identity in manifest.files.items() if found.get(file) != identity]:
        raise InputError(f"{folder}: {some(changed)} no longer as the manifest lists; convert again before uploading")

    def in_repo(file: str) -> str:
        if manifest.target.format != "gguf":
            return file
        return f"{name}-{manifest.target.dtype}.{'gguf' if file == gguf.FILE else file}"

    return Outgoing(
        in_repo(MANIFEST),
        msgspec.structs.replace(manifest, files={in_repo(file): identity for file, identity in manifest.files.items()}),
        {in_repo(file): (folder / file).absolute() for file in manifest.files},
        record,
    )
