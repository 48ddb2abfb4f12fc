"""The GGUF keys that say what a model is called, whose it is, and what it is for."""

import re
from collections.abc import Mapping
from typing import Any

from ckptflow.containers.gguf import read_metadata
from ckptflow.formats.embedders import pooling_type
from ckptflow.formats.gguf.tokenizer import fitting_name
from ckptflow.plan.index import Index
from ckptflow.records.card import as_list, converted_card, hub_repo, lasting
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.privacy import without_private
from ckptflow.records.settings import Target

_HUB = "https://huggingface.co/"
_NAME, _SIZE = "general.name", "general.size_label"
_LICENCE = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
_LISTS = {"tags": "general.tags", "language": "general.languages"}
_REPOS = {"base_model": "general.base_model", "datasets": "general.dataset"}
_OF_THE_FILE = re.compile(r"general\.(architecture|alignment|file_type|quantization_version|sampling\..*)")
_NAMING = re.compile(r"general\.(type|name|basename|finetune|size_label)")


def general_keys(index: Index, target: Target, architecture: str) -> dict[str, Any]:
    """A GGUF source's own keys stay, unless the user states others."""
    source = index.source
    kept = _source_keys(source.checkpoint)
    card = converted_card(source.origin, source.base_origin, target.card)
    keys: dict[str, Any] = {"general.type": "model", _SIZE: _size_label(index.model.values)} | kept
    for fields in (tuple(_LICENCE), *((field,) for field in _LISTS | _REPOS)):
        prefix = (_LICENCE | _LISTS | _REPOS)[fields[0]]
        if any(field in target.card for field in fields) or not any(key.startswith(prefix) for key in kept):
            keys = {key: value for key, value in keys.items() if not key.startswith(prefix)}
            keys |= _card_keys({field: card[field] for field in fields if field in card})
    wanted = target.name or kept.get(_NAME) or (hub_repo(source.origin) or "").partition("/")[2]
    if name := fitting_name(index, str(wanted)):
        keys[_NAME] = name
    if (pooling := pooling_type(source.checkpoint)) is not None:
        keys[f"{architecture}.pooling_type"] = pooling
    return keys


def card_in_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """The model-card metadata that a GGUF source holds."""
    keys = _source_keys(checkpoint)
    card = {field: keys.get(key) for field, key in (_LICENCE | _LISTS).items()}
    for field, prefix in _REPOS.items():
        urls = (str(url) for key, url in keys.items() if re.fullmatch(rf"{prefix}\.\d+\.repo_url", key))
        card[field] = [url.removeprefix(_HUB).removeprefix("datasets/") for url in urls if url.startswith(_HUB)]
    return lasting(card)


def keys_without_a_place(index: Index, format: str) -> list[str]:
    """Those of a GGUF source that neither another format's files nor its card can hold."""
    if format == "gguf":
        return []
    checkpoint = index.source.checkpoint
    on_card = tuple((_LICENCE | _LISTS | _REPOS).values())
    keys = [key for key in _source_keys(checkpoint) if not key.startswith(on_card) and not _NAMING.fullmatch(key)]
    pooling = checkpoint.format == "gguf" and pooling_type(checkpoint)
    return keys + ["pooling_type"] * bool(pooling and (format != "hf" or pooling > 3))


def _source_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    keys = read_metadata(checkpoint.place) if checkpoint.format == "gguf" else {}
    general = {key: value for key, value in keys.items() if key.startswith("general.")}
    kept = without_private({key: value for key, value in general.items() if not _OF_THE_FILE.fullmatch(key)})
    return {key: value for key, value in kept.items() if value not in ("", [])}  # the writer takes no empty value


def _card_keys(card: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: card[field] for field, key in (_LICENCE | _LISTS).items() if field in card}
    for field, prefix in _REPOS.items():
        for number, repo in enumerate(as_list(card.get(field))):
            owner, _, name = repo.rpartition("/")
            url = f"{_HUB}{'datasets/' * (field == 'datasets')}{repo}"
            entry = {"name": name, "organization": owner, "repo_url": url}
            keys |= {f"{prefix}.{number}.{key}": value for key, value in entry.items() if value}
            keys[f"{prefix}.count"] = number + 1
    return keys


def _size_label(parameters: int) -> str:
    """At least two digits, as in 135M and 8.0B."""
    scale, suffix = next(((10**n, s) for n, s in ((12, "T"), (9, "B"), (6, "M")) if parameters > 10**n), (1000, "K"))
    return f"{parameters / scale:.{0 if round(parameters / scale) >= 10 else 1}f}{suffix}"
