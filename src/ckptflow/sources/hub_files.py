"""A folder of a Hub repo at one commit. What has been seen once needs no further request."""

import posixpath
from pathlib import Path

import msgspec
from huggingface_hub import HfApi, constants

from ckptflow.errors import InputError, ResourceError
from ckptflow.records.checkpoint import TEMPLATE_FOLDER, TOKENIZER_ABOVE
from ckptflow.records.documents import read_record, write_record
from ckptflow.sources.address import Address
from ckptflow.sources.hub_errors import hub_errors
from ckptflow.sources.licenses import CARD, read_license
from ckptflow.sources.network import cache_folder, with_retries


class Snapshot(msgspec.Struct, frozen=True):
    """The client's cache knows only the files it fetched; choosing among formats offline takes the whole list."""

    commit: str
    files: list[str]


def snapshot(address: Address) -> Snapshot:
    """The repo at the address's commit or, if it has none, where its revision points now."""
    folder = cache_folder() / "snapshots" / address.repo_type / address.location
    if address.commit and (remembered := folder / f"{address.commit}.json").exists():
        return read_record(remembered, Snapshot)
    ask = HfApi().dataset_info if address.dataset else HfApi().model_info
    revision = address.commit or address.revision
    with hub_errors(address):
        info = with_retries(lambda: ask(address.location, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT))
    if not info.sha or address.commit not in (None, info.sha):
        raise ResourceError(f"{address}: the server answered with commit {info.sha}; check HF_ENDPOINT")
    found = Snapshot(info.sha, sorted(file.rfilename for file in info.siblings or ()))
    write_record(folder / f"{found.commit}.json", found)
    return found


class HubFolder:
    def __init__(self, address: Address) -> None:
        found = snapshot(address)
        self.commit, self._files = found.commit, set(found.files)
        folder, self.named = address.path, None
        if folder in self._files:
            folder, self.named = posixpath.split(folder)
        self._folder = msgspec.structs.replace(address, path=folder, commit=self.commit, bare=False)
        self.label = str(self._folder)
        listed = (folder, posixpath.join(folder, TEMPLATE_FOLDER))
        self.names = {file.removeprefix(f"{folder}/") for file in self._files if posixpath.dirname(file) in listed}
        if folder and not any(file.startswith(f"{folder}/") for file in self._files):
            raise InputError(f"{address}: no such file or folder in the repo at commit {self.commit[:12]}")
        if self._in_repo(TOKENIZER_ABOVE) in self._files:
            self.names.add(TOKENIZER_ABOVE)

    def fetch(self, name: str) -> Path:
        return self._download(self._in_repo(name))

    def license(self) -> str | None:
        return read_license(self._download(CARD)) if CARD in self._files else None

    def _in_repo(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder.path, name))

    def _download(self, path: str) -> Path:
        file = msgspec.structs.replace(self._folder, path=path)
        with hub_errors(file):
            cached = with_retries(
                lambda: HfApi().hf_hub_download(file.location, path, repo_type=file.repo_type, revision=self.commit)
            )
        return Path(cached).absolute()
