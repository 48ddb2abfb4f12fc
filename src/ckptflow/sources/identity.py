"""What identifies a source: in a manifest, and when the workflow decides what to rebuild."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ckptflow.errors import InputError, own_errors
from ckptflow.records.checkpoint import Origin
from ckptflow.records.digests import new_digest
from ckptflow.records.documents import to_json
from ckptflow.sources.address import Address
from ckptflow.sources.folders import Folder, open_folder, own_files
from ckptflow.sources.memo import identify_all, recall
from ckptflow.system.machine import usable_threads


def origin(address: Address, folder: Folder, files: Mapping[str, str], memo: Path | None, threads: int) -> Origin:
    return Origin(
        kind=address.kind,
        address=None if address.kind == "local" else address.at(None),
        commit=folder.commit,
        license=folder.license(),
        files={} if folder.commit else identify_all(files, memo, threads),
    )


@own_errors()
def fingerprint(address: Address, tokenizer: Address | None, memo: Path, *, base: Address | None = None) -> str:
    """Changes exactly when what a conversion would read changes. Hub addresses must be pinned. Uses no network."""

    def model_files(folder: Folder) -> dict[str, str]:
        from ckptflow.formats.locate import check_headers, locate

        checkpoint = locate(folder, folder.named)
        if not all(recall(Path(path), memo) for path in checkpoint.weights.values()):
            check_headers(checkpoint)
        return own_files(checkpoint, tokenizer is not None)

    def tokenizer_files(folder: Folder) -> dict[str, str]:
        from ckptflow.formats.locate import locate_tokenizer

        return locate_tokenizer(folder, folder.named)

    contents = [_content(address, model_files, memo), tokenizer and _content(tokenizer, tokenizer_files, memo)]
    return new_digest(to_json(contents)).hexdigest()


def _content(address: Address, pick: Callable[[Folder], dict[str, str]], memo: Path) -> str | Origin:
    if address.kind == "url":
        return address.url_key
    if address.kind == "hub":
        if not address.commit:
            raise InputError(f"{address}: not pinned to a commit, so its content is unknown")
        return address.at(address.commit)
    folder = open_folder(address, memo)
    return origin(address, folder, pick(folder), memo, usable_threads(8))
