"""A training run: a glob whose every match is a checkpoint, and so a model."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ckptflow.errors import InputError, some

_WILDCARD = re.compile(r"[*?[]")
# A trainer writes these after the weights. A conversion can do without them, so it would not notice their absence.
_WRITTEN_LAST = re.compile(r"(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|generation_config).*")


def _expanded(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on `~nobody`


def is_glob(text: str) -> bool:
    return (
        "://" not in text and "\0" not in text and bool(_WILDCARD.search(text)) and not os.path.lexists(_expanded(text))
    )


def checkpoints(pattern: str) -> Iterable[tuple[str, str]]:
    """The name and absolute path of each match. A name is made of the parts of the path that have wildcards."""
    whole = _expanded(pattern).absolute()
    root = next(parent for parent in whole.parents if os.path.isdir(parent))  # noqa: PTH112 - which never raises
    parts = whole.relative_to(root).parts
    for match in sorted(glob.glob(str(Path(*parts)), root_dir=root)):  # noqa: PTH207 - Path.glob takes hidden files
        name = "-".join(found for found, part in zip(Path(match).parts, parts, strict=True) if _WILDCARD.search(part))
        if _WILDCARD.search(parts[-1]) and (root / match).is_file():
            name = name.removesuffix(whole.suffix)
        yield re.sub(r"[^\w.+-]", "_", name), str(root / match)


def step(model: str, run: str) -> int | None:
    numbers = re.findall(r"\d+", model.removeprefix(run))
    return int(numbers[-1]) if numbers else None


def check_small_files(files: Iterable[str], folder: Path, previous: Path | None) -> None:
    """Raises if one of a checkpoint's `files` is cut short, or if it lacks one that the checkpoint before it has."""
    for path in map(Path, files):
        if _WRITTEN_LAST.fullmatch(path.name) or path.name.endswith("config.json"):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 64))
                ending = file.read().rstrip()
            if not ending or (path.suffix == ".json" and not ending.endswith(b"}")):
                raise InputError(f"{path}: is cut short")
    if previous and previous.is_dir():
        expected = (path.name for path in previous.iterdir() if _WRITTEN_LAST.fullmatch(path.name))
        if missing := sorted(name for name in expected if not (folder / name).exists()):
            raise InputError(f"{folder}: has no {some(missing)} yet, as {previous.name} has")
