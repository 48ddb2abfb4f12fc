"""Distributed checkpoints, joined as `dcp.load` and `zero_to_fp32.py` join them, but a few rows at a time."""

import io
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptflow.containers.state_dict import find_weights
from ckptflow.containers.stored import as_matrix
from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.files import file_weight
from ckptflow.verification.weight import Weight, Weights

_STORAGES = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64", "Long": "int64"}
_STORAGES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool"}
_TAIL_BYTES = 4096  # holds the directory of a zip of one tensor


class _StandIn:
    """Takes the place of whatever class or function a pickle names, and keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "_StandIn":
        return _StandIn(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None:
        pass

    def append(self, _: Any) -> None:
        pass


class _Storage(NamedTuple):
    path: Path
    start: int
    dtype: str


def _tensor(storage: _Storage, first: int, shape: Any, strides: Any, *_: Any) -> Weight:
    is_dense = torch.empty_strided(shape, strides, device="meta").is_contiguous()
    offset = storage.start + first * getattr(torch, storage.dtype).itemsize
    return file_weight(storage.path, offset, storage.dtype, shape, None if is_dense else strides)


class _Unpickler(pickle.Unpickler):
    """Imports nothing that the file names."""

    def __init__(self, data: bytes, path: Path, starts: dict[str, int]) -> None:
        super().__init__(io.BytesIO(data))
        self._path, self._starts = path, starts

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "OrderedDict": OrderedDict,
            "Size": lambda sizes: sizes,
            "_rebuild_tensor_v2": lambda *arguments: _tensor(*arguments),
            "_rebuild_parameter": lambda tensor, *_: tensor,
            "_rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "_rebuild_from_type_v2": lambda rebuild, _kind, arguments, _state: rebuild(*arguments),
        }
        return known.get(name) or type("StandIn", (_StandIn,), {"name": name})

    def persistent_load(self, identity: Any) -> _Storage:
        _, kind, key, *_ = identity
        return _Storage(self._path, self._starts[f"data/{key}"], _STORAGES.get(kind.name[:-7], "uint8"))


def _load(path: Path, end: int | None = None) -> Any:
    """The torch zip that ends there, with a weight for each tensor."""
    members = {}
    with path.open("rb") as file:
        file.seek(tail := 0 if end is None else max(0, end - _TAIL_BYTES))
        directory = zipfile.ZipFile(file if end is None else io.BytesIO(file.read(end - tail)))
        for member in directory.infolist():
            file.seek(tail + member.header_offset + 26)  # the lengths of the name and the extra field end its header
            members[member.filename.partition("/")[2]] = sum(struct.unpack("<2H", file.read(4))) + file.tell(), member
        start, member = members["data.pkl"]
        file.seek(start)
        data = file.read(member.file_size)
    return _Unpickler(data, path, {name: start for name, (start, _) in members.items()}).load()


def _chunk_rows(shape: tuple[int, ...], chunks: list[tuple[tuple[int, ...], Weight]], rows: range) -> Tensor:
    index = np.stack(np.unravel_index(rows, shape[:-1] or shape))
    out = torch.full((len(rows), as_matrix(shape)[1]), torch.nan).to(getattr(torch, chunks[0][1].dtype))
    for corner, chunk in chunks:
        sizes, left = chunk.shape[:-1] or chunk.shape, corner[-1] if len(shape) > 1 else 0
        inner = index - np.array(corner[: len(sizes)])[:, None]
        if (is_inside := ((inner >= 0) & (inner < np.array(sizes)[:, None])).all(axis=0)).any():
            found = shaping.picked_rows(
                chunk, torch.from_numpy(np.ravel_multi_index(tuple(inner[:, is_inside]), sizes))
            )
            out[torch.from_numpy(is_inside), left : left + found.shape[1]] = found.to(out.dtype)
    return out


def _dcp(path: Path) -> Weights:
    metadata = _Unpickler(path.read_bytes(), path, {}).load().state
    places = {(key.state["fqn"], key.state.get("offset")): at.state for key, at in metadata["storage_data"].items()}
    nested: dict[str, Any] = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.name == "TensorStorageMetadata":
            node, (*outer, last) = nested, (metadata.get("planner_data") or {}).get(name, [name])
            for key in outer:
                node = node.setdefault(str(key), {})
            node[last] = name
    weights = {}
    for own_name, name in find_weights(path, nested, str).items():
        entry, chunks = metadata["state_dict_metadata"][name].state, []
        for corner in [chunk.state["offsets"] for chunk in entry["chunks"] if all(chunk.state["sizes"])]:
            place = places[name, corner]
            chunks.append((corner, _load(path.with_name(place["relative_path"]), place["offset"] + place["length"])))
        if len(chunks) > 1:
            weights[own_name] = Weight(entry["size"], chunks[0][1].dtype, partial(_chunk_rows, entry["size"], chunks))
        elif chunks:
            weights[own_name] = chunks[0][1]
    return weights


def _flat(weight: Weight) -> Weight:
    width = as_matrix(weight.shape)[1]

    def values(rows: range) -> Tensor:
        block = weight.values(range(rows.start // width, -(-rows.stop // width)))
        return block.reshape(-1, 1)[rows.start % width :][: len(rows)]

    return Weight((prod(weight.shape),), weight.dtype, values)


def _shaped(flat: Weight, start: int, shape: tuple[int, ...]) -> Weight:
    run, width = shaping.rows_between(flat, start, start + prod(shape)), as_matrix(shape)[1]
    return Weight(
        shape, flat.dtype, lambda rows: run.values(range(rows.start * width, rows.stop * width)).view(-1, width)
    )


def _end_to_end(weights: list[Weight]) -> Weight:
    return shaping.concatenated([_flat(weight) for weight in weights if prod(weight.shape)])


def _zero(paths: list[Path]) -> Weights:
    paths = sorted(paths, key=lambda path: [int(digits) for digits in re.findall(r"\d+", path.name)])
    model_paths = [path for path in paths if path.name.endswith("_model_states.pt")]
    first = _load(model_paths[0])
    if first.get("param_shapes") is None:
        return dict(first["module"])
    ranks = [_load(path)["optimizer_state_dict"] for path in paths if path not in model_paths]
    weights = {name: first["module"][name] for name in first["buffer_names"] if name in first["module"]}
    if "fp32_flat_groups" in ranks[0]:  # stage 3
        flats, start = [_end_to_end(rank["fp32_flat_groups"]) for rank in ranks], 0
        for name, shape in (pair for group in first["param_shapes"] for pair in group.items()):
            stop = start + -(-prod(shape) // len(ranks))
            weights[name] = _shaped(_end_to_end([shaping.rows_between(flat, start, stop) for flat in flats]), 0, shape)
            start = stop
    else:
        for number, group in enumerate(first["param_shapes"]):
            flat, start = _end_to_end([rank["single_partition_of_fp32_groups"][number] for rank in ranks]), 0
            paddings = ranks[0].get("param_alignment_paddings")
            for place, (name, shape) in enumerate(group.items()):
                weights[name] = _shaped(flat, start, shape)
                start += prod(shape) + (paddings[number][place] if paddings else 0)
    if frozen := first.get("frozen_param_shapes"):
        fragments = [_load(path)["frozen_param_fragments"] for path in model_paths]
        weights |= {name: _shaped(_end_to_end([own[name] for own in fragments]), 0, frozen[name]) for name in frozen}
    shared = first.get("shared_params") or {}
    return weights | {name: weights[other] for name, other in shared.items() if other in weights}


def open_shards(paths: list[Path]) -> Weights:
    """Nothing, unless the files are those of a distributed checkpoint."""
    try:
        if metadata := [path for path in paths if path.name == ".metadata"]:
            return _dcp(*metadata)
        return _zero(paths) if any(re.search(r"rank_\d+_model_states", path.name) for path in paths) else {}
    except (pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise MismatchError(f"Python cannot read the shards in {paths[0].parent}: {error}") from error
