"""Which commit a Hub revision is, and which files it has: from the Hub, or from what the caches remember."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec
from huggingface_hub import HfApi, constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name

from ckptflow.errors import ResourceError
from ckptflow.records.documents import read_record, write_record
from ckptflow.sources.address import Address
from ckptflow.sources.hub_errors import hub_errors
from ckptflow.sources.network import cache_folder, with_retries


class Snapshot(msgspec.Struct, frozen=True):
    """The client's cache knows only the files it fetched; choosing among formats offline takes the whole list."""

    commit: str
    files: list[str]
    sizes: dict[str, int] = {}
    is_whole: bool = True


def snapshot(address: Address) -> Snapshot:
    """The repo at the address's commit, or else where its revision points now or, offline, last did."""
    commit = address.commit or (_last_seen(address) if constants.HF_HUB_OFFLINE else None)
    if commit and (remembered := _own_cache(address) / f"{commit}.json").exists():
        return read_record(remembered, Snapshot)
    if commit and constants.HF_HUB_OFFLINE and (cached := _from_client_cache(address, commit)):
        return cached
    found = _ask(address)
    with suppress(OSError):  # a read-only cache may still hold every file
        write_record(_own_cache(address) / f"{found.commit}.json", found)
        if not address.commit:
            write_record(_own_ref(address), found.commit)
    return found


def _ask(address: Address) -> Snapshot:
    ask = HfApi().dataset_info if address.dataset else HfApi().model_info
    revision, timeout = address.commit or address.revision, constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hub_errors(address):
        info = with_retries(lambda: ask(address.location, revision=revision, timeout=timeout, files_metadata=True))
    if not info.sha or address.commit not in (None, info.sha):
        raise ResourceError(f"{address}: the server answered with commit {info.sha}; check HF_ENDPOINT")
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return Snapshot(info.sha, sorted(sizes), sizes)


def _own_cache(address: Address) -> Path:
    return cache_folder() / "snapshots" / address.repo_type / address.location


def _own_ref(address: Address) -> Path:
    return _own_cache(address) / "refs" / f"{quote(address.revision, safe='')}.json"


def _client_cache(address: Address) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=address.location, repo_type=address.repo_type))


def _last_seen(address: Address) -> str | None:
    """By us or by another program, whichever was later, among the commits that have any file in the cache."""
    refs = [ref for ref in (_own_ref(address), _client_cache(address) / "refs" / address.revision) if ref.is_file()]
    commits = (ref.read_text().strip('"\n') for ref in sorted(refs, key=lambda ref: -ref.stat().st_mtime_ns))
    return next((commit for commit in commits if (_client_cache(address) / "snapshots" / commit).is_dir()), None)


def _from_client_cache(address: Address, commit: str) -> Snapshot | None:
    """`hf download` records the repo's list of files. `from_pretrained` leaves only those that it read."""
    with suppress(CachedRepoTreeNotFoundError):
        listed = get_cached_repo_tree(address.location, repo_type=address.repo_type, revision=commit)
        return Snapshot(commit, sorted(file.path for file in listed), {file.path: file.size for file in listed})
    folder = _client_cache(address) / "snapshots" / commit
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    return Snapshot(commit, sorted(sizes), sizes, is_whole=False) if sizes else None
