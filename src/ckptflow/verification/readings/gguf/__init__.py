"""GGUF, as llama.cpp loads and runs it. Each value of `general.architecture` has a module here, with `read(model)`."""

import re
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


def _without_unused(keys: dict[str, Any], weights: Weights) -> Weights:
    """No logit depends on blocks for multi-token prediction, or on the K and V of a layer that uses another's."""
    names = ("block_count", "nextn_predict_layers", "attention.shared_kv_layers")
    blocks, drafts, sharing = (keys.get(f"{keys.get('general.architecture')}.{name}", 0) for name in names)
    if not all(isinstance(count, int) for count in (blocks, drafts, sharing)):
        return weights  # the reading says which key is wrong

    def is_unused(name: str) -> bool:
        match = re.match(r"blk\.(\d+)\.(attn_(k|v|k_norm)\.)?", name)
        return match is not None and 0 < blocks - int(match[1]) <= max(drafts, sharing if match[2] else 0)

    return {name: weight for name, weight in weights.items() if not is_unused(name)}


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    parts = [read_header(Path(path)) for _, path in sorted(checkpoint.weights.items())]
    keys, weights = parts[0][0], {name: weight for _, part in parts for name, weight in part.items()}
    if len(parts) > 1 or keys.get("split.count", 0) > 1:
        found = [(part.get("split.no"), part.get("split.count")) for part, _ in parts]
        if found != [(n, len(parts)) for n in range(len(parts))] or keys.get("split.tensors.count") != len(weights):
            raise MismatchError("the split.* keys do not describe these files, so llama.cpp would refuse them")
    weights = _without_unused(keys, weights)
    has_imatrix = any(key.startswith("quantize.imatrix.") for key in keys)
    return Opened(weights, partial(_read, keys), weights.keys() - {"token_embd.weight"} if has_imatrix else ())
