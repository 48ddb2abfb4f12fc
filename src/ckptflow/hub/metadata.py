"""The front matter of a model card, by which the Hub files and links a repo."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptflow.formats.embedders import MODULES
from ckptflow.hub.results import Outgoing
from ckptflow.records.card import as_list, converted_card
from ckptflow.records.manifest import Manifest

_LIBRARIES = dict.fromkeys(("hf", "gptj", "codegen"), "transformers") | {
    name: name for name in ("gguf", "mlx", "litgpt")
}
_LISTS = ("base_model", "datasets", "language", "tags")


def card_metadata(results: Sequence[Outgoing], staying: Mapping[str, Manifest]) -> dict[str, Any]:
    """What the user states now holds for the results that are in the repo already, too."""
    manifests = [*(result.manifest for result in results), *staying.values()]
    stated = [result.card or result.manifest.target.card for result in results]
    stated += [manifest.target.card | dict(stated[0]) for manifest in staying.values()]
    cards = [converted_card(each.source, each.base_source, card) for each, card in zip(manifests, stated, strict=True)]
    # Of several models in one repo, only what is true of all.
    metadata = {key: value for key, value in cards[0].items() if all(card.get(key) == value for card in cards)}
    metadata |= {key: list(dict.fromkeys(item for card in cards for item in as_list(card.get(key)))) for key in _LISTS}
    first = results[0].manifest
    library = "sentence-transformers" if MODULES in first.files else _LIBRARIES.get(first.target.format)
    metadata["library_name"] = stated[0].get("library_name", library)
    metadata["pipeline_tag"] = stated[0].get("pipeline_tag", results[0].task)
    metadata["license"] = _licence_id({card.get("license") for card in cards})
    metadata["tags"] = list(dict.fromkeys([*metadata["tags"], *sorted(_format_tags(manifests)), "ckptflow"]))
    if len(parents := metadata["base_model"]) == 1:
        metadata["base_model"] = parents[0]
    return {key: value for key, value in metadata.items() if value not in (None, [])}


def _format_tags(manifests: Sequence[Manifest]) -> set[str]:
    targets = [manifest.target for manifest in manifests]
    tags = {target.format for target in targets} | {"imatrix" for target in targets if target.imatrix}
    return tags | {tag for target in targets if target.dtype == "fp8" for tag in ("fp8", "compressed-tensors")}


def _licence_id(licences: set[str | None]) -> str | None:
    """The Hub takes only its own ids here. The card's text gives each licence as written."""
    first, *others = {licence and licence.lower() for licence in licences}
    return "other" if others or not re.fullmatch(r"[a-z0-9.-]*", first or "") else first
