"""A folder on disk. Its files are read where they are."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ckptflow.errors import InputError
from ckptflow.records.card import CARD, read_card
from ckptflow.records.checkpoint import LEGAL, TEMPLATE_FOLDER, TOKENIZER_ABOVE

MAX_SUBFOLDER_FILES = 20_000  # a sharded checkpoint has a few for each rank


class LocalFolder:
    commit, is_local = None, True
    notes: list[str] = []

    def __init__(self, path: Path) -> None:
        # Links stay unresolved: in a Hub cache snapshot, the target has neither the name nor the siblings.
        self.named = None if path.is_dir() else _regular_file(path).name
        self._folder = path.parent if self.named else path
        self.label = str(self._folder)
        self.names = {entry.name for entry in self._folder.iterdir() if not entry.is_dir()}
        self.names |= {f"{TEMPLATE_FOLDER}/{entry.name}" for entry in self._folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")}
        if (self._folder / TOKENIZER_ABOVE).is_file():
            self.names.add(TOKENIZER_ABOVE)

    @cached_property
    def tree(self) -> dict[str, int]:
        files = {}
        for entry in self._folder.iterdir():
            if not entry.is_dir():
                files[entry.name] = _size(entry)
            elif entry.name.startswith("."):  # such as .git and .venv
                files[f"{entry.name}/"] = 0
            elif len(inside := list(islice(_walk(entry), MAX_SUBFOLDER_FILES))) < MAX_SUBFOLDER_FILES:
                files |= {str(path.relative_to(self._folder)): _size(path) for path in inside}
            else:
                files[f"{entry.name}/"] = 0
        return files

    @property
    def legal(self) -> list[str]:
        return [name for name in self.names if LEGAL.fullmatch(name)]

    def fetch(self, name: str) -> Path:
        return _regular_file(self._folder / name)

    def card(self) -> dict[str, Any]:
        return read_card(card) if (card := self._folder / CARD).is_file() else {}

    def parent(self) -> "LocalFolder":
        return LocalFolder(Path(os.path.normpath(self._folder / "..")))


def _walk(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # a broken link, or a file that the trainer has just deleted
        return 0


def _regular_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise InputError(f"{path}: not a regular file; save the data to a file first")
    if path.is_symlink():
        raise InputError(f"{path}: a link to {path.readlink()}, which does not exist; restore that file")
    raise InputError(f"{path}: no such file or folder")
