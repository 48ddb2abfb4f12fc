"""Decides which files of a folder are the checkpoint, and in which format."""

import re
from pathlib import Path

from ckptflow import tokenizer
from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError, some
from ckptflow.formats import FORMATS, llmc
from ckptflow.formats.base import TORCH_SUFFIXES, Claim
from ckptflow.formats.hf.folder import ENTRY_POINTS
from ckptflow.records.checkpoint import TOKENIZER_ABOVE, Checkpoint, Listing
from ckptflow.records.settings import Overrides

_WEIGHT_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".gguf")
_NOT_WEIGHTS = re.compile(
    r"^(\.|optimizer|scheduler|scaler|training_args|rng_state|state_\d|gpt2_tokenizer)|_(debug_state|optim_states)\."
)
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
    found = sorted(name for name in listing.names if name.endswith(_WEIGHT_SUFFIXES) and not _NOT_WEIGHTS.search(name))
    if not found:
        raise InputError(
            f"{listing.label}: holds no weights: no {', '.join(_WEIGHT_SUFFIXES)} file of a model; "
            "name the file or the subfolder that does"
        )
    if len(found) > 1:
        raise InputError(
            f"{listing.label}: holds several weight files ({some(found)}) and no index or config that joins them; "
            "restore that file, or name the one you mean"
        )
    return found[0]


def locate(listing: Listing, named: str | None) -> Checkpoint:
    """`named` is the file that the user pointed at, or None for the whole folder."""
    _refuse_adapter(listing, named)
    is_index = named and named.endswith(".index.json")  # only a config can say what its shards hold
    found = None if is_index and "config.json" not in listing.names else _claim(listing, named)
    if not found and not named:
        found = _claim(listing, named := _only_weight_file(listing))
    if not found:
        path = listing.fetch(str(named))
        raise InputError(
            f"{path}: no config.json, model_config.yaml or params.json lies beside it; put the model's config there"
        )
    name, claim = found
    beside = list(filter(tokenizer.is_tokenizer_file, listing.names)) if claim.owns_folder else []
    tokenizer_files = _fetch(listing, beside)
    if claim.tokenizer_above and TOKENIZER_ABOVE in listing.names and not tokenizer.VOCABULARIES & set(beside):
        tokenizer_files["tokenizer.model"] = str(listing.fetch(TOKENIZER_ABOVE))
    configs = _fetch(listing, list(claim.configs))
    rivals = [file for file in ENTRY_POINTS if file in listing.names] if name != "hf" and not named else []
    notes = [f"the source is {claim.weights[0]}; name {rivals[0]} to convert that instead"] if rivals else []
    return Checkpoint(name, _fetch(listing, list(claim.weights)), configs, tokenizer_files, notes)


def check_headers(checkpoint: Checkpoint) -> None:
    """Refuses a damaged file in a moment, where digesting it first could take minutes."""
    if checkpoint.format in ("llmc", "gguf"):
        FORMATS[checkpoint.format].read(checkpoint, Overrides())
    else:
        for path in checkpoint.weights.values():
            read_state_dict(Path(path))


def locate_tokenizer(listing: Listing, named: str | None) -> dict[str, str]:
    if named and named not in (*tokenizer.FILES, *tokenizer.VOCABULARIES):
        return {"tokenizer.json" if named.endswith(".json") else "tokenizer.model": str(listing.fetch(named))}
    names = [name for name in listing.names if tokenizer.is_tokenizer_file(name) and name != tokenizer.GENERATION]
    if not tokenizer.VOCABULARIES & set(names):
        raise InputError(
            f"{listing.label}: holds no tokenizer.json, tokenizer.model or other vocabulary; name a folder that does"
        )
    return _fetch(listing, names)


def default_tokenizer(checkpoint: Checkpoint) -> str | None:
    """Where to get the tokenizer that a checkpoint implies but does not hold."""
    if checkpoint.format != "llmc" or checkpoint.tokenizer:
        return None
    return llmc.implied_tokenizer(Path(*checkpoint.weights.values()))
