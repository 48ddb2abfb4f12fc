"""Model-card metadata: what a source's card declares, and what a converted model's card and GGUF keys should."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Origin
from ckptflow.records.privacy import without_private

CARD = "README.md"
MAX_FRONT_MATTER_BYTES = 1 << 20

_NAME = r"(?a:(?![\w.-]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?)"  # the Hub's rule
REPO = rf"{_NAME}/{_NAME}(?<!\.git)"

_LICENCE_KEYS = ("license", "license_name", "license_link")
_TEXT_KEYS = (*_LICENCE_KEYS, "pipeline_tag")
_LIST_KEYS = ("base_model", "datasets", "language", "tags")
# These describe the source's files, not the model.
_STORAGE_TAG = re.compile(
    r"transformers(\.js)?|pytorch|tf|jax|rust|safetensors|onnx|openvino|coreml|tflite|peft|q?lora|ckptflow|hf|gguf|mlx"
    r"|llama[.-]cpp|litgpt|fp8|gptq|awq|bitsandbytes|compressed-tensors|imatrix|\d+-?bit|base_model:.*",
    re.IGNORECASE,
)


def read_card(path: Path) -> dict[str, Any]:
    """Empty if the card cannot be read: a README is no reason to refuse a checkpoint."""
    import yaml

    with path.open("rb") as file:
        start = file.read(MAX_FRONT_MATTER_BYTES)
    front_matter = re.match(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\n---", start, re.DOTALL)
    try:
        # BaseLoader builds only strings, lists and dicts.
        metadata = front_matter and yaml.load(front_matter[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    return lasting(metadata) if isinstance(metadata, dict) else {}


def lasting(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata that is still true of the model after a conversion."""
    card: dict[str, Any] = without_private({key: as_list(metadata.get(key)) for key in (*_TEXT_KEYS, *_LIST_KEYS)})
    card["base_model"] = [name for name in card["base_model"] if re.fullmatch(REPO, name)]
    card["tags"] = [tag for tag in card["tags"] if not _STORAGE_TAG.fullmatch(tag)]
    card |= {key: card[key][0] if len(card[key]) == 1 else None for key in _TEXT_KEYS}
    return {key: value for key, value in card.items() if value}


def as_list(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item not in ("", "null", "~")]


def check_card(card: Mapping[str, Any]) -> None:
    """Refuses what a user states if it must not be published, or if the Hub would reject it after all the work."""
    for key, value in card.items():
        if without_private({key: value}) != {key: value}:
            raise InputError(f"card: {key} holds a token or a path of this machine, and cards are published; remove it")
        if key in _TEXT_KEYS and not isinstance(value, str):
            raise InputError(f"card: {key} is {value!r}; give one piece of text")
    for name in as_list(card.get("base_model")):
        if not re.fullmatch(REPO, name):
            raise InputError(f"card: base_model is {name!r}; name a model on the Hub, as ORG/REPO")


def hub_repo(origin: Origin | None) -> str | None:
    """ORG/REPO, if the origin is a model on the Hub."""
    match = origin and re.match(r"hf://(?!datasets/)([^/]+/[^/]+)", origin.address or "")
    return match[1] if match else None


def converted_card(source: Origin, base: Origin | None, stated: Mapping[str, Any]) -> dict[str, Any]:
    """What the user states wins over the source's card, and that over its base's."""
    layers = [_declared(origin) for origin in (base, source) if origin] + [dict(stated)]
    card: dict[str, Any] = {}
    for layer in layers:
        if layer.get("license", card.get("license")) != card.get("license"):
            card = {key: value for key, value in card.items() if key not in _LICENCE_KEYS}
        card |= layer
    # A whole model on the Hub is the parent of its conversions. Anything else is a fine-tune of what it names.
    parent = hub_repo(base) if base else hub_repo(source)
    parents = as_list(stated.get("base_model") or parent or source.card.get("base_model"))
    is_copy = not base and parents == [parent]
    relation = "quantized" if is_copy else "merge" if len(parents) > 1 else "finetune"
    card |= {"base_model": parents, "base_model_relation": stated.get("base_model_relation", parents and relation)}
    return {key: value for key, value in card.items() if value not in (None, [], "")}


def _declared(origin: Origin) -> dict[str, Any]:
    return origin.card | ({"license": origin.license} if origin.license else {})
