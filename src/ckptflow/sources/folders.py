"""Any address as a folder to pick files from."""

from pathlib import Path
from typing import Protocol

from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.sources.address import Address
from ckptflow.sources.local_files import LocalFolder
from ckptflow.tokenizer import GENERATION


class Folder(Listing, Protocol):
    @property
    def named(self) -> str | None:
        """The file that the address points at, if not the folder itself."""

    @property
    def commit(self) -> str | None: ...

    def license(self) -> str | None: ...


def open_folder(address: Address, memo: Path | None) -> Folder:
    if address.kind == "hub":
        from ckptflow.sources.hub_files import HubFolder

        return HubFolder(address)
    if address.kind == "url":
        from ckptflow.sources.url_files import UrlFolder

        return UrlFolder(address, memo)
    return LocalFolder(Path(address.location))


def own_tokenizer(checkpoint: Checkpoint, replaced: bool) -> dict[str, str]:
    """Stop ids and sampling settings belong to the model, so they outlast its tokenizer."""
    return {name: path for name, path in checkpoint.tokenizer.items() if not replaced or name == GENERATION}


def own_files(checkpoint: Checkpoint, tokenizer_replaced: bool) -> dict[str, str]:
    return checkpoint.weights | checkpoint.configs | own_tokenizer(checkpoint, tokenizer_replaced)
