"""Decides which files of a folder are the checkpoint, and in which format."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ckptflow import tokenizer
from ckptflow.containers.gguf import split_names
from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError, some
from ckptflow.formats import FORMATS, llmc
from ckptflow.formats.base import TORCH_SUFFIXES, Claim
from ckptflow.formats.extras import find_extras, find_legal
from ckptflow.formats.hf.folder import CONFIG as HF_CONFIG
from ckptflow.formats.hf.folder import ENTRY_POINTS, read_tensors
from ckptflow.formats.neighbours import refuse_foreign_file, why_no_weights, why_unclaimed
from ckptflow.records.card import CARD
from ckptflow.records.checkpoint import LEGAL, TOKENIZER_ABOVE, Checkpoint, Listing
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Overrides
from ckptflow.values.listings import LITGPT_WEIGHTS, find_adapter, find_shards, is_sharded

_TOKENIZER_CONFIG = "tokenizer_config.json"
_WEIGHT_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".gguf")
_NOT_WEIGHTS = re.compile(
    r"^(\.|optimizer|scheduler|scaler|training_args|rng_state|state_\d|gpt2_tokenizer|adapter_model)"
    r"|_(debug_state|optim_states)\.|mmproj|imatrix\.gguf$"
)
# The vocabularies that would be read in place of the one that the user named.
_OUTRANKING = {
    "tokenizer.model": ("tokenizer.json", "tekken.json", "vocab.json", "merges.txt"),
    "tekken.json": ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    "vocab.json": ("tokenizer.json", "tokenizer.model"),
    "merges.txt": ("tokenizer.json", "tokenizer.model"),
}


def _fetch(listing: Listing, names: Iterable[str]) -> dict[str, str]:
    return {name: str(listing.fetch(name)) for name in sorted(names)}


def _claim(listing: Listing, named: str | None) -> tuple[str, Claim] | None:
    return next(((name, claim) for name, found in FORMATS.items() if (claim := found.claim(listing, named))), None)


def _weight_files(listing: Listing) -> list[str]:
    """A split GGUF counts once, by its first part."""
    found = (name for name in listing.names if name.endswith(_WEIGHT_SUFFIXES) and not _NOT_WEIGHTS.search(name))
    return sorted({min(set(split_names(name)).intersection(listing.names)) for name in found})


def _only_weight_file(listing: Listing) -> str:
    found = _weight_files(listing)
    if not found:
        raise InputError(f"{listing.label}: holds no weights{why_no_weights(listing, _WEIGHT_SUFFIXES)}")
    if len(found) > 1:
        raise InputError(
            f"{listing.label}: holds several weight files ({some(found)}) and no index or config that joins them; "
            "restore that file, or name the one you mean"
        )
    return found[0]


def _tokenizer_files(listing: Listing) -> dict[str, str]:
    return _fetch(listing, filter(tokenizer.is_tokenizer_file, listing.names))


def adapter_files(listing: Listing, named: str | None, has_base: bool = False) -> list[str] | None:
    """None if the source is no adapter. A whole model wins over an adapter beside it, unless a base is given."""
    whole = {*ENTRY_POINTS, "lit_model.pth"}.intersection(listing.names)
    return None if whole and not (named or has_base) else find_adapter(listing, named)


def locate(listing: Listing, named: str | None, has_base: bool = False) -> Checkpoint:
    """`named` is the file that the user pointed at, or None for the whole folder.

    An adapter comes without weights, and a sharded checkpoint perhaps without a config: `on_base` completes them.
    """
    if adapter := adapter_files(listing, named, has_base):
        files = _fetch(listing, adapter)
        extras = find_extras(listing, files, 0)
        format = "litgpt" if LITGPT_WEIGHTS in files else "hf"
        return Checkpoint(format, {}, {}, _tokenizer_files(listing), [], files, extras.files, extras.left)
    refuse_foreign_file(listing, named)
    if named and (shards := find_shards(listing, named)):
        return _sharded(listing, shards)
    file = named
    is_index = named and named.endswith(".index.json")  # only a config can say what its shards hold
    found = None if is_index and HF_CONFIG not in listing.names else _claim(listing, named)
    if not found and not named:
        if shards := find_shards(listing, None):
            return _sharded(listing, shards)
        found = _claim(listing, file := _only_weight_file(listing))
    if not found:
        raise InputError(f"{listing.fetch(str(file))}: {why_unclaimed(listing)}")
    return _claimed(listing, named, *found)


def _claimed(listing: Listing, named: str | None, format: str, claim: Claim) -> Checkpoint:
    tokenizer_files = _tokenizer_files(listing) if claim.owns_folder else {}
    if claim.tokenizer_above and TOKENIZER_ABOVE in listing.names and not tokenizer.VOCABULARIES & set(tokenizer_files):
        tokenizer_files["tokenizer.model"] = str(listing.fetch(TOKENIZER_ABOVE))
    configs, weights = _fetch(listing, claim.configs), _fetch(listing, claim.weights)
    rivals = [file for file in ENTRY_POINTS if file in listing.names] if format != "hf" and not named else []
    notes = [f"the source is {claim.weights[0]}; name {rivals[0]} to convert that instead"] if rivals else []
    if configs or not named:
        extras = find_extras(listing, configs | weights, sum(Path(path).stat().st_size for path in weights.values()))
    else:
        extras = find_legal(listing, weights)  # a lone file may lie among anything
    return Checkpoint(format, weights, configs, tokenizer_files, notes, {}, *extras)


def _sharded(listing: Listing, shards: list[str]) -> Checkpoint:
    """Its config, and apart from that its tokenizer, come from the folder or else from the one above."""
    found = replace(without_weights(listing), weights=_fetch(listing, shards))
    if not (found.configs and tokenizer.VOCABULARIES & set(found.tokenizer)) and (parent := listing.parent()):
        found = _filled(found, without_weights(parent))
    return found


def without_weights(listing: Listing) -> Checkpoint:
    """A Hugging Face folder's config, tokenizer and other files, as far as it has them."""
    configs = _fetch(listing, {HF_CONFIG}.intersection(listing.names))
    extras = find_extras(listing, configs, 0) if configs else find_legal(listing, {})
    return Checkpoint("hf", {}, configs, _tokenizer_files(listing), [], {}, *extras)


def _filled(own: Checkpoint, other: Checkpoint) -> Checkpoint:
    """`own`, with whatever it lacks taken from `other`."""
    extras, left = ({}, {}) if own.configs else (other.extras, other.left)
    both = {f"{name}.base": extras[name] for name in own.extras if name in extras and LEGAL.fullmatch(name)}
    return replace(
        own,
        weights=own.weights or other.weights,
        configs=own.configs or other.configs,
        tokenizer=_overlaid(other.tokenizer, own.tokenizer),
        notes=own.notes + other.notes,
        extras={name: path for name, path in (extras | both | own.extras).items() if name != CARD},
        left=left | own.left,
    )


def _overlaid(lower: dict[str, str], upper: dict[str, str]) -> dict[str, str]:
    """Tokenizer files. Those of `lower` that a library would read in place of one of `upper`'s are dropped."""
    config = read_mapping(Path(upper[_TOKENIZER_CONFIG])) if _TOKENIZER_CONFIG in upper else None
    hidden = set() if config is None else {"special_tokens_map.json"}
    if tokenizer.VOCABULARIES & set(upper):
        hidden |= {*tokenizer.VOCABULARIES, "merges.txt", "added_tokens.json"}
    if (config or {}).get("chat_template") or any("chat_template" in name for name in upper):
        hidden |= {name for name in lower if "chat_template" in name}
    return {name: path for name, path in lower.items() if name not in hidden} | upper


def takes_base(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.adapter) or is_sharded(checkpoint.weights)


def on_base(own: Checkpoint, listing: Listing, named: str | None) -> Checkpoint:
    """An adapter or a sharded checkpoint, completed by the base that `listing` and `named` give."""
    base = locate(listing, named) if own.adapter else without_weights(listing)
    if base.adapter:
        raise InputError(f"{listing.label}: is itself an adapter; convert it to hf first, and name that as the base")
    if base.format != own.format:
        raise InputError(
            f"{listing.label}: is in the {base.format} format, and this adapter was trained on a model in the "
            f"{own.format} format; name that model as the base"
        )
    if not (own.configs or base.configs):
        raise InputError(f"{listing.label}: holds no {HF_CONFIG}; name the model that the training began from")
    whole = _filled(own, base)
    return replace(whole, from_base=sorted(name for name, path in whole.files.items() if own.files.get(name) != path))


def check_headers(checkpoint: Checkpoint) -> None:
    """Refuses a damaged file in a moment, where digesting it first could take minutes."""
    if checkpoint.format in ("llmc", "gguf"):
        FORMATS[checkpoint.format].read(checkpoint, Overrides())
    elif is_sharded(checkpoint.weights):
        read_tensors(checkpoint)
    else:
        adapter = (path for name, path in checkpoint.adapter.items() if not name.endswith((".json", ".yaml")))
        for path in (*checkpoint.weights.values(), *adapter):
            read_state_dict(Path(path))


def locate_tokenizer(listing: Listing, named: str | None) -> dict[str, str]:
    if named and named not in (*tokenizer.FILES, *tokenizer.VOCABULARIES):
        return {"tokenizer.json" if named.endswith(".json") else "tokenizer.model": str(listing.fetch(named))}
    names = [name for name in listing.names if tokenizer.is_tokenizer_file(name) and name not in tokenizer.MODEL_OWN]
    names = [name for name in names if name not in _OUTRANKING.get(named or "", ())]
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
