"""GGUF, as llama.cpp loads and runs it. Each value of `general.architecture` has a module here, with `read(model)`."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Opened, Opening, Reading
from ckptflow.verification.readings.gguf.header import read_header
from ckptflow.verification.readings.gguf.model import GgufModel
from ckptflow.verification.weight import Weights


def _read(keys: dict[str, Any], weights: Weights) -> Reading:
    architecture = str(keys.get("general.architecture"))
    name = architecture.replace("-", "_")
    module = f"{__name__}.{name}"
    if not (name.isidentifier() and find_spec(module) and hasattr(import_module(module), "read")):
        raise MismatchError(f"general.architecture is {architecture}, which is not the source's")
    model = GgufModel(architecture, keys, weights)
    reading: Reading = import_module(module).read(model)
    model.refuse_unread_keys()
    return reading


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    parts = [read_header(Path(path)) for _, path in sorted(checkpoint.weights.items())]
    keys, weights = parts[0][0], {name: weight for _, part in parts for name, weight in part.items()}
    if len(parts) > 1 or keys.get("split.count", 0) > 1:
        found = [(part.get("split.no"), part.get("split.count")) for part, _ in parts]
        if found != [(n, len(parts)) for n in range(len(parts))] or keys.get("split.tensors.count") != len(weights):
            raise MismatchError("the split.* keys do not describe these files, so llama.cpp would refuse them")
    has_imatrix = any(key.startswith("quantize.imatrix.") for key in keys)
    return Opened(weights, partial(_read, keys), weights.keys() - {"token_embd.weight"} if has_imatrix else ())
