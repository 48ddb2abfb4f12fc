"""Any address as a folder to pick files from."""

from collections.abc import ItemsView
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Checkpoint, Listing, Source
from ckptflow.sources.address import Address
from ckptflow.sources.local_files import LocalFolder
from ckptflow.tokenizer import MODEL_OWN


class Folder(Listing, Protocol):
    @property
    def named(self) -> str | None:
        """The file that the address points at, if not the folder itself."""

    @property
    def commit(self) -> str | None: ...

    @property
    def notes(self) -> list[str]:
        """On what the listing cannot show."""

    def card(self) -> dict[str, Any]: ...


def open_folder(address: Address, memo: Path | None = None) -> AbstractContextManager[Folder]:
    if address.kind == "hub":
        from ckptflow.sources.hub_files import HubFolder

        return nullcontext(HubFolder(address))
    if address.kind == "url":
        from ckptflow.sources.url_files import UrlFolder

        return UrlFolder(address, memo).on_trial()
    path = Path(address.location)
    if address.bare and not path.exists():
        raise InputError(
            f"{path}: no such file or folder; for a repo on the Hub, write hf://{'/'.join(path.parts[-2:])}"
        )
    return nullcontext(LocalFolder(path))


def own_tokenizer(checkpoint: Checkpoint, replaced: bool) -> dict[str, str]:
    """Stop ids and sampling settings belong to the model, so they outlast its tokenizer."""
    return {name: path for name, path in checkpoint.tokenizer.items() if not replaced or name in MODEL_OWN}


def own_files(checkpoint: Checkpoint, tokenizer_replaced: bool) -> dict[str, str]:
    """The files that the source itself supplies."""
    return {name: path for name, path in _read(checkpoint, tokenizer_replaced) if name not in checkpoint.from_base}


def base_files(checkpoint: Checkpoint, tokenizer_replaced: bool) -> dict[str, str]:
    return {name: path for name, path in _read(checkpoint, tokenizer_replaced) if name in checkpoint.from_base}


def files_by_origin(source: Source) -> dict[str, dict[str, str]]:
    """The files that each of a source's origins lists, by the origin's field. One that a commit pins lists none."""
    checkpoint, replaced = source.checkpoint, source.tokenizer_origin is not None
    files = {
        "origin": own_files(checkpoint, replaced),
        "base_origin": base_files(checkpoint, replaced),
        "tokenizer_origin": {name: path for name, path in checkpoint.tokenizer.items() if name not in MODEL_OWN},
    }
    return {field: files[field] for field in files if (origin := getattr(source, field)) and not origin.commit}


def _read(checkpoint: Checkpoint, tokenizer_replaced: bool) -> ItemsView[str, str]:
    return replace(checkpoint, tokenizer=own_tokenizer(checkpoint, tokenizer_replaced)).files.items()
