"""Which files of a Hugging Face folder hold the weights, and how new ones are sharded."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ckptflow.containers.dtypes import DTYPES
from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.sniff import container_of, refuse_placeholder
from ckptflow.containers.stored import MAX_TENSORS, Stored, check_limit, damaged
from ckptflow.errors import InputError, some
from ckptflow.formats.base import Claim
from ckptflow.plan.output import Planned, WeightFile, in_shards
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.documents import read_mapping, to_json
from ckptflow.system.stamps import Stamp, stamp_of
from ckptflow.values import Tensor
from ckptflow.values.adapters import peft
from ckptflow.values.contents import Contents
from ckptflow.values.leftovers import refuse_derived_weights
from ckptflow.values.listings import is_sharded
from ckptflow.values.quantised import dequantised
from ckptflow.values.sharded import read_shards, with_published_names

CONFIG, INDEX = "config.json", ".index.json"
MAX_INDEX_BYTES = 64 << 20
MAX_SHARDS = 99_999
SHARD_TENSORS = 30_000  # keeps a header within the 100 MB that safetensors reads, whatever it lists
# In the order that transformers tries them.
ENTRY_POINTS = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
_SAME_SAVE = "take the index and every shard from the same save"
_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.\w+$")
_OUTSIDE = re.compile(r"[/\\]|^\.\.$")


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


@lru_cache(maxsize=2)
def _parse_config(path: Path, _stamp: Stamp) -> dict[str, Any]:
    refuse_placeholder(path)
    return read_mapping(path)


def read_config(path: Path) -> dict[str, Any]:
    return deepcopy(_parse_config(path, stamp_of(path)))


def _weight_map(path: Path) -> dict[str, str]:
    return _parse_index(path, stamp_of(path))


@lru_cache(maxsize=1)
def _parse_index(path: Path, _stamp: Stamp) -> dict[str, str]:
    refuse_placeholder(path)
    check_limit(path, "the index's length", path.stat().st_size, MAX_INDEX_BYTES)
    content = path.read_bytes().removeprefix(BOM_UTF8)
    check_limit(path, "the tensor count", content.count(b","), MAX_TENSORS)  # before parsing costs memory
    try:
        weight_map = msgspec.json.decode(content, type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, f"not a valid index ({error})") from error
    shards = set(weight_map.values())
    check_limit(path, "the shard count", len(shards), MAX_SHARDS)
    if outside := [name for name in shards if _OUTSIDE.search(name.removeprefix("./"))]:
        raise InputError(f"{path}: names {min(outside)!r}, which is outside its folder; keep the shards beside it")
    plain = {name: name.removeprefix("./") for name in shards}  # one string for each shard, not for each tensor
    return {name: plain[shard_name] for name, shard_name in weight_map.items()}


def _entry_point(listing: Listing, named: str | None) -> str | None:
    if named in (None, CONFIG):
        chosen = read_config(listing.fetch(CONFIG)).get("transformers_weights")
        if chosen and (not isinstance(chosen, str) or chosen not in listing.names or "/" in chosen):
            raise InputError(f"{listing.label}: {CONFIG} names the weights {chosen!r}, which are absent; restore them")
        return chosen or next((name for name in ENTRY_POINTS if name in listing.names), None)
    assert named
    if named.endswith(INDEX):
        return named
    for name in sorted(listing.names):
        is_index = name.endswith(Path(named).suffix + INDEX) and not name.startswith(".")
        if is_index and named in _weight_map(listing.fetch(name)).values():
            return name
    if re.fullmatch(r"lit-llama\.pth|consolidated\.(\d+\.pth|safetensors)", named):
        return None
    if container_of(path := listing.fetch(named)) in ("gguf", "flat"):
        return None
    if _SHARD.search(named):
        raise InputError(f"{path}: is one shard of several, and no index beside it lists it; restore the *{INDEX} file")
    return named


def claim(listing: Listing, named: str | None) -> Claim | None:
    if CONFIG not in listing.names or not (entry := _entry_point(listing, named)):
        return None
    if not entry.endswith(INDEX):
        return Claim([entry], [CONFIG])
    shards = sorted(set(_weight_map(listing.fetch(entry)).values()))
    if missing := [name for name in shards if name not in listing.names]:
        raise InputError(f"{listing.label}: a shard that {entry} lists is missing: {some(missing)}; download it")
    return Claim(shards, [CONFIG, entry])


def _read_files(checkpoint: Checkpoint) -> dict[str, Stored]:
    index = next((Path(path) for name, path in checkpoint.configs.items() if name.endswith(INDEX)), None)
    weight_map = _weight_map(index) if index else {}
    tensors: dict[str, Stored] = {}
    for shard_name, path in sorted(checkpoint.weights.items()):
        found = read_state_dict(Path(path))
        if index and (strays := [name for name in found if weight_map.get(name) != shard_name]):
            raise InputError(f"{index}: disagrees with {shard_name}, which holds {some(strays)}; {_SAME_SAVE}")
        tensors |= found
    if absent := [f"{name} in {shard_name}" for name, shard_name in weight_map.items() if name not in tensors]:
        raise InputError(f"{index}: disagrees with its shards: missing {some(absent)}; {_SAME_SAVE}")
    if not tensors:
        raise InputError(f"{some(checkpoint.weights.values())}: holds no tensors; save the model again")
    return tensors


def read_tensors(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    """As the weight files name them."""
    return read_shards(checkpoint.weights) if is_sharded(checkpoint.weights) else _read_files(checkpoint)


def read_source(checkpoint: Checkpoint) -> Contents:
    """The plain model that the files amount to: joined, dequantised, and with its adapter merged."""
    path = Path(checkpoint.configs[CONFIG])
    contents = Contents(read_config(path), dict(read_tensors(checkpoint)))
    if is_sharded(checkpoint.weights):
        contents = with_published_names(path, contents)
    contents = dequantised(path, contents, keeps_layout=checkpoint.format == "mlx")
    refuse_derived_weights(contents.tensors)
    return peft.merged(checkpoint.adapter, contents) if checkpoint.adapter else contents


def shard(tensors: list[Planned], max_bytes: int) -> tuple[list[WeightFile], dict[str, bytes]]:
    """The weight files, and their index if there are several."""
    groups = [
        group[start : start + SHARD_TENSORS]
        for group in in_shards(tensors, max_bytes)
        for start in range(0, len(group), SHARD_TENSORS)
    ]
    files = [
        WeightFile(
            f"model-{n:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else ENTRY_POINTS[0],
            "safetensors",
            sorted(group, key=lambda tensor: -DTYPES[tensor.entry.dtype].size),  # keeps every tensor aligned
        )
        for n, group in enumerate(groups, 1)
    ]
    if len(files) == 1:
        return files, {}
    weight_map = {entry.name: file.name for file in files for tensor in file.tensors for entry in tensor.entries}
    index = {"metadata": {"total_size": sum(tensor.size for tensor in tensors)}, "weight_map": weight_map}
    return files, {ENTRY_POINTS[1]: to_json(index)}
