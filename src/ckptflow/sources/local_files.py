"""A folder on disk. Its files are read where they are."""

from pathlib import Path

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import TEMPLATE_FOLDER, TOKENIZER_ABOVE
from ckptflow.sources.licenses import CARD, read_license


class LocalFolder:
    commit = None

    def __init__(self, path: Path) -> None:
        # Links stay unresolved: in a Hub cache snapshot, the target has neither the name nor the siblings.
        self.named = None if path.is_dir() else _regular_file(path).name
        self._folder = path.parent if self.named else path
        self.label = str(self._folder)
        self.names = {entry.name for entry in self._folder.iterdir() if not entry.is_dir()}
        self.names |= {f"{TEMPLATE_FOLDER}/{entry.name}" for entry in self._folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")}
        if (self._folder / TOKENIZER_ABOVE).is_file():
            self.names.add(TOKENIZER_ABOVE)

    def fetch(self, name: str) -> Path:
        return _regular_file(self._folder / name)

    def license(self) -> str | None:
        return read_license(card) if (card := self._folder / CARD).is_file() else None


def _regular_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise InputError(f"{path}: not a regular file; save the data to a file first")
    if path.is_symlink():
        raise InputError(f"{path}: a link to {path.readlink()}, which does not exist; restore that file")
    raise InputError(f"{path}: no such file or folder")
