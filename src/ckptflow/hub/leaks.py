"""The last look at a result's files before they are published."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckptflow.errors import RefusalError, some
from ckptflow.records.documents import MAX_DOCUMENT_BYTES
from ckptflow.records.privacy import holds_token, is_model_text, keys_with_paths, paths_in_text, without_private


def refuse_leaks(paths: Mapping[str, Path]) -> None:
    """A result keeps the paths that its model may need in order to load, and one of version 0.1.0 may hold more."""
    for name, path in paths.items():
        if path.stat().st_size <= MAX_DOCUMENT_BYTES and (leak := _leak(name, path.read_bytes())):
            raise RefusalError(
                f"{path}: {leak}, so the result is not uploaded; "
                "in the source, remove it or name a repo on the Hub in its place"
            )


def _leak(name: str, content: bytes) -> str | None:
    if holds_token(content):
        return "holds an access token"
    if is_model_text(name):
        return None
    with suppress(ValueError, RecursionError):  # a binary file, or JSON that is none
        text = content.decode("utf-8-sig")
        if not name.endswith(".json"):
            return f"holds the private path {paths[0]}" if (paths := paths_in_text(text)) else None
        document = json.loads(text)
        if keys := sorted(set(keys_with_paths(document))):
            return f"holds a private path under {some(keys)}"
        if json.dumps(without_private(document, keeps_paths=True)) != json.dumps(document):
            return "holds a token or a password"
    return None
