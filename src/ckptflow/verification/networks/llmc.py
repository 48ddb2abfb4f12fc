"""llm.c's GPT-2. No library reads its file, so this is a second reader that shares nothing with the first."""

from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import torch

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.networks.base import Given, Settings
from ckptflow.verification.networks.reference import Gpt2Reference
from ckptflow.verification.weights import Library, Weight, Weights

_FIELDS = {"attention norm": "ln1", "qkv": "qkv", "out": "attproj", "mlp norm": "ln2", "up": "fc", "down": "fcproj"}
_LAYER = {
    role + kind: f"{field}{letter}.{{}}"
    for role, field in _FIELDS.items()
    for kind, letter in (("", "w"), (" bias", "b"))
}


def _header(checkpoint: Checkpoint) -> tuple[Path, list[int]]:
    path = Path(*checkpoint.weights.values())
    return path, np.fromfile(path, "<i4", 8).tolist()


def _rows(path: Path, dtype: torch.dtype, start: int, width: int, rows: range) -> torch.Tensor:
    size = width * dtype.itemsize
    data = np.fromfile(path, np.uint8, len(rows) * size, offset=start + rows.start * size)
    return torch.from_numpy(data).view(dtype).view(len(rows), width)


class Llmc(Gpt2Reference):
    EMBEDDING, POSITIONS, FINAL_NORM, HEAD = "wte", "wpe", ("lnfw", "lnfb"), "wte"
    layer, hides_padding = _LAYER, True

    @classmethod
    def open(cls, checkpoint: Checkpoint, library: Library, or_ours: bool) -> Weights:
        path, header = _header(checkpoint)
        if len(header) < 8 or header[1] not in (3, 5) or min(header) < 1 or header[4] > 10_000:
            raise InputError(f"{path}: not a whole llm.c header of version 3 or 5")
        _, version, context, _, layers, _, width, padded = header
        shapes: dict[str, tuple[int, ...]] = {"wte": (padded, width), "wpe": (context, width)}
        matrices = {"qkv": (3, 1), "attproj": (1, 1), "fc": (4, 1), "fcproj": (1, 4)}
        for field in _FIELDS.values():
            shape = tuple(width * n for n in matrices.get(field, (1,)))
            shapes |= {f"{field}w.{i}": shape for i in range(layers)}
            shapes |= {f"{field}b.{i}": shape[:1] for i in range(layers)}
        dtype, offset, weights = "float32" if version == 3 else "bfloat16", 1024, {}
        for name, shape in (shapes | {"lnfw": (width,), "lnfb": (width,)}).items():
            weights[name] = Weight(shape, dtype, partial(_rows, path, getattr(torch, dtype), offset, prod(shape[1:])))
            offset += prod(shape) * getattr(torch, dtype).itemsize
        if offset != path.stat().st_size:
            raise InputError(f"{path}: expected {offset:,} bytes, found {path.stat().st_size:,}")
        library.notes.append(f"no library reads llm.c files, so a second reader of ckptflow's read {path.name}")
        return weights

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        context, vocab, layers, heads, width = _header(checkpoint)[1][2:7]
        self.settings = Settings(vocab, width, layers, heads, width // heads, context, 1e-5, "gelu_new")


NETWORKS = {"gpt2": Llmc}
