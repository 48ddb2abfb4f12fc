"""A verified result under the names that it takes in a repo."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptflow.containers.gguf import read_metadata
from ckptflow.errors import InputError, RefusalError, some
from ckptflow.formats.embedders import MODULES
from ckptflow.formats.gguf.modelfile import MODELFILE, for_file
from ckptflow.hub.leaks import refuse_leaks
from ckptflow.hub.names import gguf_name, label_of
from ckptflow.records.card import CARD
from ckptflow.records.digests import FileIdentity, new_digest
from ckptflow.records.documents import read_mapping, read_record
from ckptflow.records.manifest import MANIFEST, Manifest, read_manifest, sealed
from ckptflow.records.privacy import without_paths
from ckptflow.sources.memo import identify_all
from ckptflow.tokenizer import TokenIds, chat, describe, is_tokenizer_file
from ckptflow.verification.record import Record

HASHING_THREADS = 4


class Outgoing(msgspec.Struct, frozen=True):
    name: str  # <model>[-<size>]
    manifest_name: str
    manifest: Manifest  # lists the files by their names in the repo
    contents: dict[str, Path | bytes]  # by the same names
    record: Record
    card: Mapping[str, Any]  # the metadata that the user states
    task: str | None  # the Hub's `pipeline_tag`, if the files tell it
    prompt: str | None  # the chat template, rendered for one question

    def renamed(self, names: Mapping[str, str]) -> "Outgoing":
        files = {names.get(file, file): identity for file, identity in self.manifest.files.items()}
        contents = {names.get(file, file): content for file, content in self.contents.items()}
        return replace(self, manifest=with_files(self.manifest, files), contents=contents)

    def repeats(self, other: "Outgoing") -> bool:
        is_native = self.manifest.target.dtype == "native" != other.manifest.target.dtype
        return is_native and self.manifest.target.format == "gguf" and self.manifest.files == other.manifest.files


def with_files(manifest: Manifest, files: dict[str, FileIdentity]) -> Manifest:
    changed = replace(manifest, files=files, notes=[without_paths(note) for note in manifest.notes])
    return sealed(changed) if manifest.xxh3_128 else changed


def read_result(folder: Path, record_path: Path, name: str, card: Mapping[str, Any]) -> Outgoing:
    """Refuses a result that has not passed verification, has changed since, or holds something private."""
    manifest, record = read_manifest(folder), read_record(record_path, Record)
    if not record.passed:
        raise RefusalError(f"{folder}: failed verification, so it is not uploaded")
    if "none" in (record.level, manifest.verification):
        raise RefusalError(f"{folder}: not verified, so it is not uploaded; set `verify` to full or tensors")
    present = {file: str(folder / file) for file in manifest.files if (folder / file).is_file()}
    found = identify_all(present, None, HASHING_THREADS)
    if changed := [file for file, identity in manifest.files.items() if found.get(file) != identity]:
        raise InputError(f"{folder}: {some(changed)} no longer as the manifest lists; convert again before uploading")
    files = {file: identity for file, identity in manifest.files.items() if file != CARD}  # the repo gets its own
    paths = {file: (folder / file).absolute() for file in files}
    refuse_leaks(paths)
    gguf = min((path for path in paths.values() if path.suffix == ".gguf"), default=None)
    keys = read_metadata(gguf) if gguf else {}
    task, prompt = _task(manifest, paths, keys), _prompt(paths, gguf)
    result = Outgoing(name, MANIFEST, with_files(manifest, files), {**paths}, record, card, task, prompt)
    return _with_gguf_names(result, paths, keys) if gguf else result


def _with_gguf_names(result: Outgoing, paths: Mapping[str, Path], keys: Mapping[str, Any]) -> Outgoing:
    from gguf import LlamaFileType

    dtype = result.manifest.target.dtype
    label = LlamaFileType(keys["general.file_type"]).name.partition("_")[2] if dtype == "native" else label_of(dtype)
    stem = f"{result.name}-{label}"
    if MODELFILE in paths:
        content = for_file(paths[MODELFILE].read_text(), lambda file: gguf_name(stem, file)).encode()
        files = result.manifest.files | {MODELFILE: FileIdentity(len(content), new_digest(content).hexdigest())}
        result = replace(
            result, manifest=replace(result.manifest, files=files), contents=result.contents | {MODELFILE: content}
        )
    renamed = result.renamed({file: gguf_name(stem, file) for file in paths})
    return replace(renamed, manifest_name=gguf_name(stem, MANIFEST))


def _task(manifest: Manifest, paths: Mapping[str, Path], keys: Mapping[str, Any]) -> str | None:
    stated: str | None = manifest.source.card.get("pipeline_tag")
    if MODULES in paths or keys.get(f"{keys.get('general.architecture')}.pooling_type"):
        return stated or "feature-extraction"
    if manifest.target.format != "hf":
        return "text-generation"  # whatever else the source could do has stayed behind
    classes = str(read_mapping(paths["config.json"]).get("architectures"))
    return stated or ("text-generation" if re.search("CausalLM|LMHeadModel", classes) else None)


def _prompt(paths: Mapping[str, Path], gguf: Path | None) -> str | None:
    files = {name: str(path) for name, path in paths.items() if is_tokenizer_file(name)}
    with suppress(InputError, RefusalError):  # a tokenizer that was copied unread
        return chat.sample_prompt(describe(files, TokenIds(), None, str(gguf) if gguf else None))
    return None
