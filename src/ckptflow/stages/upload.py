"""Stage 6: push verified results to a Hub repo as one commit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.errors import InputError, own_errors, some
from ckptflow.hub import check_repo_name


class Item(msgspec.Struct, frozen=True):
    folder: str  # a published result
    record: str  # its verification record
    name: str  # <model>[-<size>]
    card: dict[str, Any] = {}  # the metadata that the user states for the model card


class Receipt(msgspec.Struct, frozen=True):
    repo: str
    commit: str
    card_kept: bool = False  # a person wrote or edited the card, so it may not describe this upload


@own_errors()
def upload(repo: str, items: Sequence[Item], *, private: bool = True) -> Receipt:
    """`private` applies to a new repo only. Only GGUF results may go up together."""
    from ckptflow.hub.push import push
    from ckptflow.hub.results import read_result

    check_repo_name(repo)
    if not items:
        raise InputError(f"{repo}: no result to upload")
    results = [read_result(Path(item.folder), Path(item.record), item.name, item.card) for item in items]
    # `native` may be the very file of another dtype, and then has its name too.
    results = [result for result in results if not any(map(result.repeats, results))]
    formats = {result.manifest.target.format for result in results}
    if len(results) > 1 and (formats != {"gguf"} or len({result.manifest_name for result in results}) < len(results)):
        raise InputError(
            f"{some(item.folder for item in items)} cannot share {repo}: only GGUF results that differ in model, "
            "size or dtype can; give each its own repo"
        )
    return Receipt(repo, *push(repo, results, private))


@own_errors()
def check_access(repos: Sequence[str]) -> None:
    """Refuse now what `upload` would be refused after hours of conversion. Creates nothing."""
    for repo in repos:
        check_repo_name(repo)
    if repos:
        from ckptflow.hub.access import check_writable

        check_writable(sorted(set(repos)))
