"""Results into a repo, as one commit on top of the state that was read."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

import msgspec
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ckptflow.errors import RefusalError, ResourceError, some
from ckptflow.formats.hf.folder import ENTRY_POINTS
from ckptflow.hub.access import require_token
from ckptflow.hub.card import is_generated, render_card
from ckptflow.hub.results import Outgoing
from ckptflow.records.card import CARD
from ckptflow.records.documents import to_json
from ckptflow.records.manifest import MANIFEST, Manifest
from ckptflow.sources import Address
from ckptflow.sources.hub_errors import hub_errors
from ckptflow.sources.hub_files import HubFolder
from ckptflow.sources.network import with_retries
from ckptflow.tokenizer import is_tokenizer_file

_HEAD_MOVED = 412


def push(repo: str, results: Sequence[Outgoing], private: bool) -> tuple[str, bool]:
    """The commit that holds the results, and whether a person's card was kept."""
    require_token([repo])
    with hub_errors(Address("hub", repo)):
        # Made once, since each hashes its file. A retry resends nothing that the Hub has stored.
        files = [CommitOperationAdd(name, path) for result in results for name, path in result.paths.items()]
        with_retries(lambda: HfApi().create_repo(repo, private=private, exist_ok=True))
        commit, card_kept = with_retries(lambda: _commit(repo, results, files), also_on=_HEAD_MOVED)
    # The client skips, without a word, whatever the repo's .gitignore matches.
    if skipped := {file.path_in_repo for file in files} - HubFolder(Address("hub", repo, commit=commit)).names:
        raise ResourceError(f"hf://{repo}: the Hub left out {some(sorted(skipped))}; check the repo's .gitignore")
    return commit, card_kept


def _commit(repo: str, results: Sequence[Outgoing], files: list[CommitOperationAdd]) -> tuple[str, bool]:
    """Reads the repo afresh: the last attempt may have landed, or someone else may have committed."""
    remote = HubFolder(Address("hub", repo))
    earlier = _read_manifests(remote)
    manifests = {result.manifest_name: result.manifest for result in results}
    stale = _stale_files(remote, earlier, manifests)
    documents = {name: to_json(manifest) for name, manifest in manifests.items()}
    card = remote.fetch(CARD).read_bytes().decode(errors="replace") if CARD in remote.names else ""
    card_kept = bool(card.strip()) and not is_generated(card)
    if not card_kept:
        records = {result.manifest_name: result.record for result in results}
        documents[CARD] = render_card(repo, earlier | manifests, records, card).encode()
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *map(copy, files),  # the client notes on each what the repo held at the time
        *(CommitOperationAdd(name, content) for name, content in documents.items()),
        *map(CommitOperationDelete, stale),
    ]
    summary = ", ".join(sorted({f"{each.target.format} {each.target.dtype}" for each in manifests.values()}))
    # The client leaves out unchanged files, and makes no commit of nothing.
    info = HfApi().create_commit(repo, operations, commit_message=f"Convert to {summary}", parent_commit=remote.commit)
    return info.oid, card_kept


def _read_manifests(remote: HubFolder) -> dict[str, Manifest]:
    manifests = {}
    for name in remote.names:
        if name == MANIFEST or name.endswith(f".{MANIFEST}"):
            with suppress(msgspec.DecodeError):  # another tool's
                manifests[name] = msgspec.json.decode(remote.fetch(name).read_bytes(), type=Manifest)
    return manifests


def _stale_files(remote: HubFolder, earlier: dict[str, Manifest], manifests: dict[str, Manifest]) -> list[str]:
    """What the same results listed before and no longer do. Refuses to leave a mix of two models behind."""
    replaced = {name: earlier[name] for name in manifests if name in earlier}
    for name, old in replaced.items():
        if old.target.format != manifests[name].target.format:
            raise RefusalError(
                f"{remote.label} holds a result in the {old.target.format} format, which this one would partly "
                "overwrite; choose another repo, or delete that result's files there"
            )
    wanted = {file for manifest in (earlier | manifests).values() for file in manifest.files}
    stale = {file for old in replaced.values() for file in old.files if file in remote.names} - wanted
    # Beside anything but a GGUF file, a loader would take another's weights, template or stop ids for ours.
    is_folder = MANIFEST in manifests
    foreign = remote.names - {file for old in earlier.values() for file in old.files} - set(earlier)
    if clashes := sorted(
        name
        for name in foreign
        if name in wanted or name in manifests or (is_folder and (name == ENTRY_POINTS[0] or is_tokenizer_file(name)))
    ):
        raise RefusalError(
            f"{remote.label} holds {some(clashes)}, which ckptflow did not upload and this result would overwrite or "
            "be loaded with; choose another repo, or delete those files there"
        )
    return sorted(stale)
