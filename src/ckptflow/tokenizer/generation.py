"""A model's defaults for generating: generation_config.json, or a GGUF's `general.sampling` keys."""

from pathlib import Path
from typing import Any

from ckptflow.records.documents import as_type, read_mapping
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer.description import GENERATION, Tokenizer

PREFIX = "general.sampling."
# The name in generation_config.json -> the GGUF key and its type. Only llama.cpp has those of the second group.
SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
} | {
    name: (name, kind)
    for kind, names in {
        float: ("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta"),
        int: ("penalty_last_n", "mirostat"),
        str: ("sequence",),
    }.items()
    for name in names
}


def for_inference(stated: dict[str, Any]) -> dict[str, Any]:
    """Without anything private, and without the `use_cache: false` that training leaves, which slows generation."""
    return {key: value for key, value in without_private(stated).items() if key != "use_cache" or value}


def is_setting(key: str) -> bool:
    """Whether a key changes what is generated. Token ids are a matter of their own."""
    return not (key.startswith(("_", "output_")) or key.endswith("_version") or key == "use_cache" or is_id(key))


def is_id(key: str) -> bool:
    return key in ("bos_token_id", "eos_token_id", "pad_token_id")


def settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """The model's defaults, as generation_config.json spells them."""
    if GENERATION in tokenizer.files:
        return for_inference(read_mapping(Path(tokenizer.files[GENERATION])))
    return _from_gguf(Path(tokenizer.gguf)) if tokenizer.gguf else {}


def _from_gguf(path: Path) -> dict[str, Any]:
    from ckptflow.containers.gguf import read_metadata

    metadata = read_metadata(path)
    stated: dict[str, Any] = {
        name: as_type(metadata[PREFIX + key], kind, f"{path}: {PREFIX}{key}")
        for name, (key, kind) in SAMPLING.items()
        if PREFIX + key in metadata
    }
    found = {name: float(f"{value:.7g}") if isinstance(value, float) else value for name, value in stated.items()}
    if found.get("temperature", 1) <= 0:  # greedy, beside which transformers refuses the settings of sampling
        return {"do_sample": False} | {name: found[name] for name in found.keys() & {"repetition_penalty"}}
    if found.get("top_k", 0) < 0:
        found["top_k"] = 0
    return found | ({"do_sample": True} if found.keys() - {"repetition_penalty"} else {})


def gguf_keys(tokenizer: Tokenizer, model_config: dict[str, Any]) -> dict[str, Any]:
    """Models from before generation_config.json state their defaults in their config."""
    is_old = GENERATION not in tokenizer.files and model_config.get("do_sample") is True
    stated = dict(model_config) if is_old else settings(tokenizer)
    stated |= {"temperature": 0.0} if stated.get("do_sample") is False else {}
    return {
        PREFIX + key: as_type(stated[name], kind, f"{tokenizer.files.get(GENERATION, 'config.json')}: {name}")
        for name, (key, kind) in SAMPLING.items()
        if stated.get(name) is not None
    }
