"""What identifies a source: in a manifest, and when the workflow decides what to rebuild."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.errors import InputError, own_errors
from ckptflow.records.checkpoint import Checkpoint, Origin
from ckptflow.records.documents import to_json
from ckptflow.sources.address import Address
from ckptflow.sources.folders import Folder, base_files, open_folder, own_files
from ckptflow.sources.memo import identify_all


def origin(
    address: Address, folder: Folder, files: Mapping[str, str], memo: Path | None, implied: Mapping[str, Any]
) -> Origin:
    """`implied` is the card metadata that the model's own files give."""
    card = {**implied, **folder.card()}
    return Origin(
        kind=address.kind,
        address=None if address.kind == "local" else address.at(None),
        commit=folder.commit,
        license=card.pop("license", None),
        files={} if folder.commit else identify_all(files, memo, 1),
        card=card,
    )


class Inventory(msgspec.Struct, frozen=True):
    """Changes exactly when what a conversion would read changes, given the content of `files`."""

    files: dict[str, str]  # the local ones, as source/NAME, tokenizer/NAME or base/NAME -> absolute path
    facts: str  # all the rest, wherever the files lie: pinned addresses, card metadata, the names of files left


@own_errors()
def inventory(
    address: Address, tokenizer: Address | None, *, base: Address | None = None, whole: bool = False
) -> Inventory:
    """Uses no network, so Hub addresses must be pinned. With `whole`, a file that is cut short is an error."""
    from ckptflow.formats.locate import check_headers, locate, locate_tokenizer, on_base

    places = {"source": address, "tokenizer": tokenizer, "base": base}
    facts: dict[str, object] = {role: _remote(at) for role, at in places.items() if at and at.kind != "local"}
    files: dict[str, dict[str, str]] = {}
    replaced, checkpoint = tokenizer is not None, None
    if address.kind == "local":
        with open_folder(address) as folder:
            checkpoint = locate(folder, folder.named, base is not None)
            if whole:
                check_headers(checkpoint)
            files["source"], facts["source"] = own_files(checkpoint, replaced), [folder.card(), checkpoint.left]
    if tokenizer and tokenizer.kind == "local":
        with open_folder(tokenizer) as folder:
            files["tokenizer"], facts["tokenizer"] = locate_tokenizer(folder, folder.named), folder.card()
    if base and base.kind == "local":
        with open_folder(base) as folder:
            if checkpoint:
                checkpoint = on_base(checkpoint, folder, folder.named)
                files["base"] = base_files(checkpoint, replaced)
            else:  # only the remote source knows which of the base's files it needs
                checkpoint = _all_of_base(folder)
                files["base"] = checkpoint.files
            facts["base"] = [folder.card(), checkpoint.left]
    paths = {f"{role}/{name}": path for role, found in files.items() for name, path in found.items()}
    return Inventory(paths, to_json(facts).decode())


def _all_of_base(folder: Folder) -> Checkpoint:
    from ckptflow.formats.locate import locate, without_weights

    try:
        return locate(folder, folder.named)
    except InputError:
        return without_weights(folder)


def _remote(address: Address) -> str:
    if address.kind == "url":
        return address.url_key
    if not address.commit:
        raise InputError(f"{address}: not pinned to a commit, so its content is unknown")
    return address.at(address.commit)
