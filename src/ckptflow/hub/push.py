"""Results into a repo, as one commit on top of the state that was read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import cache
from pathlib import Path

import msgspec
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationCopy, CommitOperationDelete, HfApi

from ckptflow.containers.dtypes import FLOATS
from ckptflow.errors import RefusalError, ResourceError, some
from ckptflow.formats.hf.folder import ENTRY_POINTS
from ckptflow.hub.access import require_token
from ckptflow.hub.card import is_generated, render_card
from ckptflow.hub.names import label_of, model_and_label
from ckptflow.hub.results import Outgoing, with_files
from ckptflow.records.card import CARD
from ckptflow.records.checkpoint import LEGAL
from ckptflow.records.digests import identify
from ckptflow.records.documents import to_json
from ckptflow.records.manifest import MANIFEST, Manifest
from ckptflow.sources import Address
from ckptflow.sources.hub_errors import hub_errors
from ckptflow.sources.hub_files import HubFolder
from ckptflow.sources.network import with_retries
from ckptflow.tokenizer import is_tokenizer_file

_HEAD_MOVED = 412

Manifests = dict[str, Manifest]  # by their names in the repo


def push(repo: str, results: Sequence[Outgoing], private: bool) -> tuple[str, bool]:
    """The commit that holds the results, and whether a person's card was kept."""
    require_token([repo])
    # Made once, since each hashes its file. A retry resends nothing that the Hub has stored.
    addition = cache(CommitOperationAdd)
    with hub_errors(Address("hub", repo)):
        with_retries(lambda: HfApi().create_repo(repo, private=private, exist_ok=True))
        commit, names, card_kept = with_retries(lambda: _commit(repo, results, addition), also_on=_HEAD_MOVED)
    # The client skips, without a word, whatever the repo's .gitignore matches.
    if skipped := names - HubFolder(Address("hub", repo, commit=commit)).tree.keys():
        raise ResourceError(f"hf://{repo}: the Hub left out {some(sorted(skipped))}; check the repo's .gitignore")
    return commit, card_kept


def _commit(
    repo: str, results: Sequence[Outgoing], addition: Callable[[str, Path | bytes], CommitOperationAdd]
) -> tuple[str, set[str], bool]:
    """Reads the repo afresh: the last attempt may have landed, or someone else may have committed."""
    remote = HubFolder(Address("hub", repo))
    earlier = _read_manifests(remote)
    replaced = {name for result in results for name in _names_ever(result)}
    staying, moves = _relabelled({name: old for name, old in earlier.items() if name not in replaced}, remote, replaced)
    results = _beside_other_licences(results, remote, earlier, staying)
    manifests = {result.manifest_name: result.manifest for result in results}
    _refuse_mixing(remote, earlier, manifests)
    contents = {name: content for result in results for name, content in result.contents.items()}
    contents |= {
        name: to_json(new) for name, new in (staying | manifests).items() if name in manifests or name not in earlier
    }
    card = remote.fetch(CARD).read_bytes().decode(errors="replace") if CARD in remote.names else ""
    card_kept = bool(card.strip()) and not is_generated(card)
    if not card_kept:
        contents[CARD] = render_card(repo, results, staying, card).encode()
    stale = (_listed(earlier) - _listed(staying | manifests)).intersection(remote.tree)
    operations: list[CommitOperation] = [
        *(copy(addition(name, content)) for name, content in contents.items()),  # the client notes things on each
        *(CommitOperationCopy(old, new, remote.commit) for old, new in moves.items()),
        *map(CommitOperationDelete, sorted(stale)),
    ]
    summary = ", ".join(sorted({f"{each.target.format} {each.target.dtype}" for each in manifests.values()}))
    # The client leaves out unchanged files, and makes no commit of nothing.
    info = HfApi().create_commit(repo, operations, commit_message=f"Convert to {summary}", parent_commit=remote.commit)
    return info.oid, _listed(manifests), card_kept


def _listed(manifests: Manifests) -> set[str]:
    return {*manifests, *(file for manifest in manifests.values() for file in manifest.files)}


def _read_manifests(remote: HubFolder) -> Manifests:
    manifests = {}
    for name in sorted(remote.names):
        if name == MANIFEST or name.endswith(f".{MANIFEST}"):
            with suppress(msgspec.DecodeError):  # another tool's
                manifests[name] = msgspec.json.decode(remote.fetch(name).read_bytes(), type=Manifest)
    return manifests


def _names_ever(result: Outgoing) -> set[str]:
    """Of its manifest. Version 0.1.0 named a GGUF result by its dtype, not by llama.cpp's label."""
    target, label = result.manifest.target, model_and_label(result.manifest_name)[1]
    dtypes = {target.dtype, *(dtype for dtype in FLOATS if label_of(dtype) == label)} if target.format == "gguf" else ()
    return {result.manifest_name, *(f"{result.name}-{dtype}.{MANIFEST}" for dtype in dtypes)}


def _relabelled(manifests: Manifests, remote: HubFolder, taken: set[str]) -> tuple[Manifests, dict[str, str]]:
    """Results of version 0.1.0 under today's names, and their files' moves. Only its file tells `native`'s label."""
    renamed, moves = {}, {}
    for name, manifest in manifests.items():
        model, dtype = model_and_label(name)
        old, new = f"{model}-{dtype}.gguf", f"{model}-{label_of(dtype)}.gguf"
        new_name = f"{model}-{label_of(dtype)}.{MANIFEST}"
        is_old = dtype == manifest.target.dtype != "native" and list(manifest.files) == [old] and old in remote.names
        if is_old and not {new, new_name} & (taken | remote.names):
            renamed[new_name], moves[old] = with_files(manifest, {new: manifest.files[old]}), new
        else:
            renamed[name] = manifest
    return renamed, moves


def _beside_other_licences(
    results: Sequence[Outgoing], remote: HubFolder, earlier: Manifests, staying: Manifests
) -> list[Outgoing]:
    """A licence never replaces a person's, or another model's: it goes beside that one, as <model>-LICENSE."""
    held = {name: identify(remote.fetch(name)) for name in set(remote.legal) - _listed(earlier)}
    models = {result.name for result in results}
    for name, manifest in staying.items():
        held |= {} if model_and_label(name)[0] in models else manifest.files
    placed = []
    for result in results:
        legal = {name: identity for name, identity in result.manifest.files.items() if LEGAL.fullmatch(name)}
        clashes = [name for name, identity in legal.items() if held.setdefault(name, identity) != identity]
        placed.append(result.renamed({name: f"{result.name}-{name}" for name in clashes}))
    return placed


def _refuse_mixing(remote: HubFolder, earlier: Manifests, manifests: Manifests) -> None:
    """Refuses to leave a mix of two models behind."""
    for name in manifests.keys() & earlier.keys():
        if earlier[name].target.format != manifests[name].target.format:
            raise RefusalError(
                f"{remote.label} holds a result in the {earlier[name].target.format} format, which this one would "
                "partly overwrite; choose another repo, or delete that result's files there"
            )
    # Beside anything but a GGUF file, a loader would take another's weights, template or stop ids for ours.
    is_folder, wanted = MANIFEST in manifests, _listed(manifests)
    if clashes := sorted(
        name
        for name in remote.tree.keys() - _listed(earlier) - set(remote.legal)
        if name in wanted or (is_folder and (name == ENTRY_POINTS[0] or is_tokenizer_file(name)))
    ):
        raise RefusalError(
            f"{remote.label} holds {some(clashes)}, which ckptflow did not upload and this result would overwrite or "
            "be loaded with; choose another repo, or delete those files there"
        )
