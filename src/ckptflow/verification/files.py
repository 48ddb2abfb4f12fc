"""Opens safetensors and torch files as weights, sharing no parser with `containers`."""

import mmap
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.sniff import container_of
from ckptflow.containers.state_dict import find_weights
from ckptflow.containers.stored import Stored, as_matrix, truncated
from ckptflow.errors import InputError
from ckptflow.verification.errors import is_machines_fault
from ckptflow.verification.weight import Weight, Weights, rows_of

_SMALL_FILE_BYTES = 64 << 20
_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS_DTYPES |= {"F8_E8M0": "float8_e8m0fnu"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def _bytes(path: Path, offset: int, size: int, *, mapped: bool) -> Tensor:
    """No file stays open. A mapping, which suits a few values out of many, is released with the tensor."""
    with path.open("rb") as file:
        if file.seek(0, os.SEEK_END) < offset + size:
            raise truncated(path, offset + size)
        if mapped:
            lead = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=offset - lead)
            return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
        file.seek(offset)
        file.readinto((data := np.empty(size, np.uint8)).data)
    return torch.from_numpy(data) if size else torch.empty(0, dtype=torch.uint8)


class _Place(msgspec.Struct, frozen=True, gc=False):
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: Sequence[int] | None

    def __call__(self, rows: range) -> Tensor:
        path, offset, dtype, shape, strides = msgspec.structs.astuple(self)
        if strides is None:
            size = (width := as_matrix(shape)[1]) * dtype.itemsize
            data = _bytes(path, offset + rows.start * size, len(rows) * size, mapped=False)
            return data.view(dtype).view(len(rows), width)
        extent = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        whole = _bytes(path, offset, extent * dtype.itemsize, mapped=True).view(dtype).as_strided(shape, strides)
        if len(shape) == 1:
            return whole[rows.start : rows.stop, None].clone()
        return whole[tuple(map(torch.from_numpy, np.unravel_index(rows, shape[:-1])))]


def file_weight(
    path: Path, offset: int, dtype: str, shape: Sequence[int], strides: Sequence[int] | None = None
) -> Weight:
    """`offset` is in bytes, and `strides` in values; without them the tensor is row-major."""
    shape = tuple(shape)
    return Weight(shape, dtype, _Place(path, offset, getattr(torch, dtype), shape, strides and tuple(strides)))


class _Entry(msgspec.Struct, gc=False):
    dtype: str = ""  # the header's metadata has none
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


def _safetensors(path: Path) -> Weights:
    """The library judges the file. It cannot give rows without keeping their pages, so they are read here."""
    safe_open(path, "numpy")
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    weights, shapes = {}, dict[tuple[int, ...], tuple[int, ...]]()
    for name, raw in header.items():  # there may be 100,000, so equal names and shapes are kept once
        entry = msgspec.json.decode(raw, type=_Entry)
        offset, shape = 8 + length + entry.data_offsets[0], shapes.setdefault(entry.shape, entry.shape)
        weights[sys.intern(name)] = file_weight(path, offset, _SAFETENSORS_DTYPES[entry.dtype], shape)
    return weights


def _torch_weight(path: Path, tensor: Tensor) -> Weight:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not tensor.is_meta:
        return Weight(tuple(tensor.shape), dtype, partial(rows_of, tensor.detach()))
    start = tensor.untyped_storage()._checkpoint_offset if tensor.numel() else 0
    assert start is not None
    offset = start + int(tensor.storage_offset()) * tensor.itemsize
    return file_weight(path, offset, dtype, tensor.shape, None if tensor.is_contiguous() else tensor.stride())


def _torch(path: Path, is_zip: bool) -> Weights:
    """On the meta device `torch.load` reads no values, and says where in a zip they lie."""
    if not is_zip and path.stat().st_size > _SMALL_FILE_BYTES:
        raise ValueError("torch can read a legacy file only whole")
    with warnings.catch_warnings(action="ignore"):
        root = torch.load(path, map_location="meta" if is_zip else "cpu", weights_only=True)
    return {name: _torch_weight(path, tensor) for name, tensor in find_weights(path, root, Tensor).items()}


class Files:
    """`own_reader` serves where torch cannot. A result of ours gets none: its program must be able to read it."""

    def __init__(self, notes: list[str], own_reader: Callable[[dict[str, Stored]], Weights] | None = None) -> None:
        self.notes, self._own_reader = notes, own_reader

    def state_dict(self, paths: Iterable[str]) -> Weights:
        return {name: weight for path in paths for name, weight in self._open(Path(path)).items()}

    def _open(self, path: Path) -> Weights:
        container = container_of(path)
        stored = None if container == "safetensors" else read_state_dict(path)  # for the clearer errors
        try:
            return _safetensors(path) if stored is None else _torch(path, container == "torch-zip")
        except Exception as error:  # torch refuses a pickle with many kinds of error
            if is_machines_fault(error):
                raise
            if isinstance(error, SafetensorError):
                read_state_dict(path)
            if stored is None or not self._own_reader:
                raise InputError(f"{path}: its own library cannot read it: {str(error).splitlines()[0]}") from error
        self.notes.append(f"torch cannot read {path.name} safely or in parts, so ckptflow's own reader did")
        return self._own_reader(stored)
