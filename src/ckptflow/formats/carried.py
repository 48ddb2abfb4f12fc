"""The files of a source that go into a result beside its weights, config and tokenizer, and notes on the rest."""

import json
import re
from contextlib import suppress
from pathlib import Path

from ckptflow.errors import some
from ckptflow.formats import embedders
from ckptflow.formats.gguf.general import keys_without_a_place
from ckptflow.plan.index import Index
from ckptflow.records.card import CARD
from ckptflow.records.checkpoint import LEGAL, Copy
from ckptflow.records.documents import MAX_DOCUMENT_BYTES
from ckptflow.records.privacy import holds_token, is_model_text, prose_without_paths, without_private, without_secrets
from ckptflow.records.settings import Target

_QUANTISER_SETTINGS = re.compile(r"(hf_)?quant(ize|ization)?_config\.json|quant_log\.csv|recipe\.yaml")
_PROSE = re.compile(r".*\.(md|rst|txt|html?|sh|ipynb)")
_MOST_NAMES = 20


def carry(index: Index, target: Target) -> tuple[dict[str, bytes | Copy], list[str]]:
    checkpoint = index.source.checkpoint
    has_code = "auto_map" in json.loads(index.model.hf_config)
    files: dict[str, bytes | Copy] = dict(embedders.modules_for(index, target.format))
    left, cleaned = dict(checkpoint.left), []
    for name, path in sorted(checkpoint.extras.items()):
        if _is_expressed_otherwise(name, index, target):
            continue
        if reason := _reason_to_leave(name, index, target):
            left[name] = reason
        elif (content := _without_private(name, Path(path), has_code)) is None:
            left[name] = "holds an access token"
        else:
            files[name] = content
            cleaned += [name] * isinstance(content, bytes)
    notes = [
        f"left behind ({reason}): {some(sorted(name for name in left if left[name] == reason), _MOST_NAMES)}"
        for reason in sorted(set(left.values()))
    ]
    if cleaned:
        notes.append(f"access tokens or private paths were removed from {some(cleaned, _MOST_NAMES)}")
    if keys := keys_without_a_place(index, target.format):
        notes.append(f"left behind (only a GGUF file has such keys): {some(keys, _MOST_NAMES)}")
    return files, notes


def _is_expressed_otherwise(name: str, index: Index, target: Target) -> bool:
    if name == CARD:  # its metadata goes into the manifest, and from there onto the result's own card
        return target.format != index.source.checkpoint.format or target.format == "gguf"
    return target.format == "gguf" and name in embedders.pooling_files(index.source.checkpoint)


def _reason_to_leave(name: str, index: Index, target: Target) -> str | None:
    if LEGAL.fullmatch(name):
        return None
    formats = {index.source.checkpoint.format, index.model.format}
    if target.format == "gguf" or target.format not in formats | ({"hf"} if "mlx" in formats else set()):
        return f"{target.format} has no place for such files"
    if name.endswith(".py") and index.model.facts.qkv_parts:
        return "code for the source's layout of the attention weights"
    if _QUANTISER_SETTINGS.fullmatch(name) and target.dtype != "native":
        return "settings of the source's quantisation"
    return None


def _without_private(name: str, path: Path, has_code: bool) -> bytes | Copy | None:
    """None for a binary file that holds a token, since it cannot be edited."""
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        return Copy(str(path))
    content = path.read_bytes()
    try:
        text = content.decode(errors="surrogateescape" if _PROSE.fullmatch(name) else "strict")  # Latin-1 too
    except UnicodeDecodeError:
        return None if holds_token(content) else Copy(str(path))
    if is_model_text(name):
        return without_secrets(text).encode(errors="surrogateescape") if holds_token(content) else Copy(str(path))
    is_prose = _PROSE.fullmatch(name) or LEGAL.fullmatch(name)
    may_load_paths = not is_prose and (has_code or name.endswith(".py") or name == embedders.MODULES)
    if name.endswith(".json"):
        with suppress(ValueError, RecursionError):
            document = json.loads(text.removeprefix("\ufeff"))
            cleaned = json.dumps(without_private(document, keeps_paths=may_load_paths), indent=2)
            return Copy(str(path)) if cleaned == json.dumps(document, indent=2) else f"{cleaned}\n".encode()
    cleaned = without_secrets(text) if may_load_paths else prose_without_paths(text)
    return Copy(str(path)) if cleaned == text else cleaned.encode(errors="surrogateescape")
