"""A folder of a Hub repo at one commit. What has been seen once needs no further request."""

import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.records.card import CARD, read_card
from ckptflow.records.checkpoint import LEGAL, TEMPLATE_FOLDER, TOKENIZER_ABOVE, NotCachedError
from ckptflow.sources.address import Address
from ckptflow.sources.hub_errors import hub_errors
from ckptflow.sources.network import with_retries, writing_to_cache
from ckptflow.sources.snapshots import snapshot


class HubFolder:
    is_local = False

    def __init__(self, address: Address) -> None:
        found = snapshot(address)
        self.commit, self._files = found.commit, set(found.files)
        folder, self.named = address.path, None
        if folder in self._files:
            folder, self.named = posixpath.split(folder)
        self._folder = replace(address, path=folder, commit=self.commit, bare=False)
        self.label = str(self._folder)
        prefix = f"{folder}/" if folder else ""
        self.tree = {
            file.removeprefix(prefix): found.sizes.get(file, 0) for file in found.files if file.startswith(prefix)
        }
        if folder and not self.tree:
            raise InputError(f"{address}: no such file or folder in the repo at commit {self.commit[:12]}")
        self.names = {name for name in self.tree if posixpath.dirname(name) in ("", TEMPLATE_FOLDER)}
        if self._in_repo(TOKENIZER_ABOVE) in self._files:
            self.names.add(TOKENIZER_ABOVE)
        # A repo's licence covers its subfolders.
        self._legal = {name: name for name in self._files if "/" not in name and LEGAL.fullmatch(name)}
        self._legal |= {name: prefix + name for name in self.names if LEGAL.fullmatch(name)}
        self.legal = list(self._legal)
        unseen = "offline mode is on, so any file of the repo that is not in the cache was not seen"
        self.notes = [] if found.is_whole else [unseen]

    def fetch(self, name: str) -> Path:
        return self._download(self._legal.get(name) or self._in_repo(name))

    def card(self) -> dict[str, Any]:
        with suppress(NotCachedError):
            return read_card(self._download(CARD)) if CARD in self._files else {}
        return {}

    def parent(self) -> "HubFolder | None":
        return (
            HubFolder(replace(self._folder, path=posixpath.dirname(self._folder.path))) if self._folder.path else None
        )

    def _in_repo(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder.path, name))

    def _download(self, path: str) -> Path:
        file = replace(self._folder, path=path)
        with hub_errors(file), writing_to_cache():
            cached = with_retries(
                lambda: HfApi().hf_hub_download(file.location, path, repo_type=file.repo_type, revision=self.commit)
            )
        return Path(cached).absolute()
