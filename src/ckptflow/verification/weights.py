"""Tensors that are read a block of rows at a time: from a file by the consumer's library, or from a plan."""

import ctypes
import mmap
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ckptflow.containers.dtypes import QUANTISED
from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.sniff import container_of
from ckptflow.containers.state_dict import find_weights
from ckptflow.containers.stored import Stored
from ckptflow.engine.assembly import Assembler
from ckptflow.errors import InputError
from ckptflow.plan.view import View, whole
from ckptflow.values.reading import Reader
from ckptflow.verification.quantised import ggml_weight
from ckptflow.verification.weight import Weight, Weights, rows_of

_REOPEN_BYTES = 32 << 20  # mapped pages count as memory until their mapping goes
_SMALL_FILE_BYTES = 64 << 20


def _weight(tensor: torch.Tensor, raw: Callable[[range], torch.Tensor]) -> Weight:
    return Weight(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), raw)


def planned_weight(assembler: Assembler, view: View, dtype: str) -> Weight:
    """Before rounding: its rows come in the source's dtype, or float32, whatever `dtype` they are bound for."""

    def raw(rows: range) -> torch.Tensor:
        bits, found = assembler.unrounded(view, rows)
        return torch.from_numpy(bits).view(getattr(torch, found))

    return Weight(view.shape, dtype, raw)


class Library:
    """Opens files with `safetensors`, `torch.load` and `gguf`, and keeps few of their pages in memory."""

    def __init__(self, enter: Callable[[Reader], Reader]) -> None:
        self._enter = enter
        self._open: dict[Path, Any] = {}
        self._touched = 0
        self._mappings: list[tuple[int, int]] = []
        self.notes: list[str] = []

    def _count(self, block: torch.Tensor) -> torch.Tensor:
        self._touched += block.nbytes
        if self._touched > _REOPEN_BYTES:
            self._open.clear()
            self._touched = 0
            # These are slow to reopen. Their pages are clean, so one that is still in use is just read again.
            for start, end in self._mappings:
                start -= start % mmap.PAGESIZE
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
        return block

    def _rows(self, tensor: torch.Tensor, rows: range) -> torch.Tensor:
        return self._count(rows_of(tensor, rows))

    def _safetensor(self, path: Path, name: str) -> torch.Tensor:
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor: torch.Tensor = self._open[path].get_tensor(name)
        return tensor

    def _safetensor_rows(self, path: Path, name: str, rows: range) -> torch.Tensor:
        return self._rows(self._safetensor(path, name), rows)

    def _safetensors(self, path: Path) -> Weights:
        names = safe_open(path, "pt").keys()
        return {
            name: _weight(self._safetensor(path, name), partial(self._safetensor_rows, path, name)) for name in names
        }

    def _torch(self, path: Path, is_zip: bool) -> Weights:
        with warnings.catch_warnings(action="ignore"):
            root = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        tensors = {name: tensor.detach() for name, tensor in find_weights(path, root, torch.Tensor).items()}
        storages = [tensor.untyped_storage() for tensor in tensors.values() if tensor.numel()]
        if is_zip and storages:
            self._mappings.append(
                (min(s.data_ptr() for s in storages), max(s.data_ptr() + s.nbytes() for s in storages))
            )
        return {name: _weight(tensor, partial(self._rows, tensor)) for name, tensor in tensors.items()}

    def _ours(self, stored: dict[str, Stored]) -> Weights:
        assembler = Assembler(stored, self._enter(Reader(stored.values())))
        return {name: planned_weight(assembler, whole(name, t.shape), t.dtype) for name, t in stored.items()}

    def state_dict(self, paths: Iterable[str], *, or_ours: bool) -> Weights:
        """`or_ours` allows our own reader where the library cannot serve."""
        weights: Weights = {}
        for path in map(Path, paths):
            stored, container = read_state_dict(path), container_of(path)  # for the clearer errors
            try:
                if container == "safetensors":
                    weights |= self._safetensors(path)
                elif container == "torch-zip" or path.stat().st_size <= _SMALL_FILE_BYTES:
                    weights |= self._torch(path, container == "torch-zip")
                else:
                    raise MemoryError("torch cannot map a legacy file")
            except Exception as error:  # torch refuses a pickle with many kinds of error
                if not or_ours or isinstance(error, SafetensorError):
                    raise InputError(f"{path}: its own library cannot read it: {str(error).splitlines()[0]}") from error
                self.notes.append(f"torch cannot read {path.name} safely or in parts, so ckptflow's own reader did")
                weights |= self._ours(stored)
        return weights

    def gguf(self, path: Path) -> Weights:
        from ckptflow.verification.gguf_reader import ReaderWithoutArrays

        reader = ReaderWithoutArrays(path)
        self._mappings.append((reader.data.ctypes.data, reader.data.ctypes.data + reader.data.nbytes))
        weights = {}
        for found in reader.tensors:
            kind, tensor = found.tensor_type.name, torch.from_numpy(found.data)
            tensor = tensor.view(torch.bfloat16) if kind == "BF16" else tensor
            weight = _weight(tensor, partial(self._rows, tensor))
            if kind.lower() in QUANTISED:
                weight = ggml_weight(tuple(map(int, found.shape[::-1])), kind.lower(), weight.raw)
            weights[found.name] = weight
        return weights


def gathered(parts: Sequence[tuple[Weight, range]]) -> Weight:
    """These rows of these weights, one after another."""

    def raw(rows: range) -> torch.Tensor:
        blocks, top = [], 0
        for weight, own in parts:
            if wanted := own[max(0, rows.start - top) : max(0, rows.stop - top)]:
                blocks.append(weight.raw(wanted))
            top += len(own)
        return torch.cat(blocks)

    first = parts[0][0]
    return Weight((sum(len(own) for _, own in parts), *first.shape[1:]), first.dtype, raw)


def side_by_side(parts: Sequence[Weight]) -> Weight:
    shape = (parts[0].shape[0], sum(part.shape[1] for part in parts))
    return Weight(shape, parts[0].dtype, lambda rows: torch.cat([part.raw(rows) for part in parts], dim=1))
