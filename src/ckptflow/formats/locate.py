"""Decides which files of a folder are the checkpoint, and in which format."""

from pathlib import Path

from ckptflow import tokenizer
from ckptflow.checkpoint import TOKENIZER_ABOVE, Checkpoint, Listing
from ckptflow.containers.sniff import container_of
from ckptflow.errors import InputError, some
from ckptflow.formats import FORMATS, llmc
from ckptflow.formats.base import TORCH_SUFFIXES, Claim

_WEIGHT_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".gguf")
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "training_args", "rng_state", "state_", "gpt2_tokenizer")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def _fetch(listing: Listing, names: list[str]) -> dict[str, str]:
    return {name: str(listing.fetch(name)) for name in sorted(names)}


def _claim(listing: Listing, named: str | None) -> tuple[str, Claim] | None:
    return next(((name, claim) for name, found in FORMATS.items() if (claim := found.claim(listing, named))), None)


def _refuse_adapter(listing: Listing, named: str | None) -> None:
    for name in [named] if named else listing.names:
        if name in _ADAPTER_FILES or (name.endswith((".lora", ".adapter")) and "lit_model.pth" not in listing.names):
            raise InputError(
                f"{listing.label}: {name} marks a LoRA or other adapter, not a whole model; merge it first"
            )


def _only_weight_file(listing: Listing) -> str:
    found = sorted(
        name
        for name in listing.names
        if name.endswith(_WEIGHT_SUFFIXES) and "/" not in name and not name.startswith((".", *_NOT_WEIGHTS))
    )
    if not found:
        raise InputError(f"{listing.label}: holds no weights: no {', '.join(_WEIGHT_SUFFIXES)} file of a model")
    if len(found) > 1:
        raise InputError(
            f"{listing.label}: holds several weight files ({some(found)}) and no index or config that joins them; "
            "restore that file, or name the one you mean"
        )
    return found[0]


def locate(listing: Listing, named: str | None) -> Checkpoint:
    """`named` is the file that the user pointed at, or None for the whole folder."""
    _refuse_adapter(listing, named)
    found = _claim(listing, named)
    if not found and not named:
        found = _claim(listing, named := _only_weight_file(listing))
    if not found:
        container_of(path := listing.fetch(str(named)))
        raise InputError(
            f"{path}: no config.json, model_config.yaml or params.json lies beside it; put the model's config there"
        )
    name, claim = found
    beside = [file for file in tokenizer.FILES if file in listing.names] if claim.owns_folder else []
    tokenizer_files = _fetch(listing, beside)
    if claim.tokenizer_above and TOKENIZER_ABOVE in listing.names and not any("tokenizer" in file for file in beside):
        tokenizer_files["tokenizer.model"] = str(listing.fetch(TOKENIZER_ABOVE))
    configs = _fetch(listing, list(claim.configs))
    return Checkpoint(name, _fetch(listing, list(claim.weights)), configs, tokenizer_files)


def locate_tokenizer(listing: Listing, named: str | None) -> dict[str, str]:
    if named and named not in tokenizer.FILES:
        return {"tokenizer.json" if named.endswith(".json") else "tokenizer.model": str(listing.fetch(named))}
    names = [name for name in tokenizer.FILES if name in listing.names and name != "generation_config.json"]
    if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & set(names):
        raise InputError(f"{listing.label}: holds no tokenizer.json, tokenizer.model or vocab.json")
    return _fetch(listing, names)


def default_tokenizer(checkpoint: Checkpoint) -> str | None:
    """Where to get the tokenizer that a checkpoint implies but does not hold."""
    if checkpoint.format != "llmc" or checkpoint.tokenizer:
        return None
    return llmc.implied_tokenizer(Path(*checkpoint.weights.values()))
