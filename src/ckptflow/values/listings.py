"""Recognises what training leaves behind, from the names of a folder's files."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ckptflow.errors import InputError, some
from ckptflow.records.checkpoint import Listing
from ckptflow.records.documents import read_mapping

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
LITGPT_CONFIG, LITGPT_WEIGHTS = "hyperparameters.yaml", "lit_model.pth.lora"
DCP_METADATA = ".metadata"
ZERO_FILE = re.compile(
    r"(?:.*/)?(?:(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<slice>\d+)_(?P<kind>model|optim)_states\.pt"
)
_OPTIMIZER_FOLDER = re.compile(r"(.*/)?optim\w*")


class Base(NamedTuple):
    """The base model as an adapter names it: a Hub id, or a path on the machine that trained it."""

    name: str
    revision: str | None = None


def find_adapter(listing: Listing, named: str | None) -> list[str] | None:
    """An adapter's config and weights. `named` is the file that the user pointed at, if any."""
    names = {named} if named else set(listing.names)
    if other := [name for name in names if re.fullmatch(r"lit_model\.pth\.adapter(_v2)?|adapters\.safetensors", name)]:
        kind = "an mlx-lm adapter" if other[0].endswith("safetensors") else "a LLaMA-Adapter of LitGPT's"
        raise InputError(f"{listing.label}: {other[0]} is {kind}; only the LoRA of PEFT and of LitGPT can be merged")
    if LITGPT_WEIGHTS in names:
        files = [LITGPT_CONFIG, LITGPT_WEIGHTS]
    elif names & {PEFT_CONFIG, *PEFT_WEIGHTS}:
        present = (name for name in (named, *PEFT_WEIGHTS) if name in PEFT_WEIGHTS and name in listing.names)
        files = [PEFT_CONFIG, next(present, PEFT_WEIGHTS[0])]
    else:
        return None
    if missing := [name for name in files if name not in listing.names]:
        raise InputError(f"{listing.label}: holds an adapter whose {missing[0]} is missing; restore that file")
    return files


def adapter_base(files: Mapping[str, str]) -> Base | None:
    """`files` maps the names that `find_adapter` gave to paths. Refuses an adapter that no base could help."""
    if PEFT_CONFIG in files:
        from ckptflow.values.adapters.peft_config import read_peft_config

        config = read_peft_config(Path(files[PEFT_CONFIG]))
        return Base(config.base_model_name_or_path, config.revision) if config.base_model_name_or_path else None
    name = read_mapping(Path(files[LITGPT_CONFIG])).get("checkpoint_dir")
    return Base(name) if name and isinstance(name, str) else None


def _is_shard(name: str) -> bool:
    return name.endswith(".distcp") or ZERO_FILE.fullmatch(name) is not None


def is_sharded(weights: Mapping[str, str]) -> bool:
    """Whether a checkpoint's weight files are those that `find_shards` gave."""
    return any(map(_is_shard, weights)) or any(PurePosixPath(name).name == DCP_METADATA for name in weights)


def _latest(listing: Listing, folders: set[str]) -> set[str]:
    """DeepSpeed keeps every step, and names the last in a file."""
    if "latest" not in listing.tree:
        return folders
    step = listing.fetch("latest").read_text(errors="replace").strip()
    if step not in folders:
        raise InputError(f"{listing.label}: `latest` names {step!r}, which is missing; name the step's own folder")
    return {step}


def find_shards(listing: Listing, named: str | None) -> list[str] | None:
    """The files of a torch.distributed or DeepSpeed checkpoint that lies in the folder, or in one just below it."""
    if named and not _is_shard(named) and named not in (DCP_METADATA, "latest"):
        return None
    by_folder: dict[str, list[str]] = {}
    for name in listing.tree:
        path = PurePosixPath(name)
        if len(path.parts) <= 2 and not _OPTIMIZER_FOLDER.fullmatch(str(path.parent)) and is_sharded({name: name}):
            by_folder.setdefault(str(path.parent), []).append(name)
    if not by_folder:
        return None
    folders = {"."} if "." in by_folder else _latest(listing, set(by_folder))
    if len(folders) > 1:
        raise InputError(
            f"{listing.label}: holds several sharded checkpoints ({some(sorted(folders))}); name the one you mean"
        )
    return sorted(by_folder[folders.pop()])
