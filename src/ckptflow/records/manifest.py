"""`manifest.json`: what a result folder holds and how it was made. Equal inputs give equal bytes."""

from pathlib import Path
from typing import Any

import msgspec

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Origin
from ckptflow.records.digests import FileIdentity, identify, new_digest
from ckptflow.records.documents import read_record
from ckptflow.records.settings import Level, Overrides, Target
from ckptflow.version import __version__

MANIFEST = "manifest.json"
SCHEMA_VERSION = 1


class Manifest(msgspec.Struct, frozen=True):
    schema_version: int
    source: Origin
    tokenizer_source: Origin | None
    target: Target
    overrides: Overrides
    model: dict[str, Any]  # the family and its hyper-parameters
    tools: dict[str, str]  # versions; always has "ckptflow"
    files: dict[str, FileIdentity]  # every file of the folder but this one
    notes: list[str]  # what the format could not hold
    verification: Level = "none"
    base_source: Origin | None = None  # an adapter's base, or where a sharded checkpoint's config came from
    xxh3_128: str | None = None  # of the fields above but `verification`, so that an edit to this file shows too

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def read_manifest(folder: Path) -> Manifest:
    manifest = read_record(folder / MANIFEST, Manifest)
    if manifest.schema_version > SCHEMA_VERSION:
        raise InputError(f"{folder / MANIFEST}: written by a later ckptflow; upgrade to read it")
    return manifest


def _digest(fields: dict[str, Any]) -> str:
    content = {key: value for key, value in fields.items() if key not in ("verification", "xxh3_128")}
    return new_digest(msgspec.json.encode(content, order="sorted")).hexdigest()


def sealed(manifest: Manifest) -> Manifest:
    """With its own digest."""
    return msgspec.structs.replace(manifest, xxh3_128=_digest(msgspec.json.decode(msgspec.json.encode(manifest))))


def is_unedited(path: Path) -> bool:
    """Of a manifest that `read_manifest` accepts. Those of version 0.1.0 have no digest, and are taken on trust."""
    fields = msgspec.json.decode(path.read_bytes())
    return fields.get("xxh3_128") in (None, _digest(fields))


def portable(target: Target) -> Target:
    """`target` as a manifest records it: with the imatrix's digest in place of its path."""
    if target.imatrix is None:
        return target
    return msgspec.structs.replace(target, imatrix=f"xxh3_128:{identify(Path(target.imatrix)).xxh3_128}")


def tool_versions(target: Target) -> dict[str, str]:
    """Only the libraries whose version can change a byte."""
    tools = {"ckptflow": __version__}
    if target.format == "gguf":
        from importlib.metadata import version

        tools["gguf"] = version("gguf")
    return tools
