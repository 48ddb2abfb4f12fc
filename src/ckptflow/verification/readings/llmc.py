"""llm.c's GPT-2. No library reads its file, so this is a second reader that shares nothing with the first."""

from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification import shaping
from ckptflow.verification.files import file_weight
from ckptflow.verification.readings.base import Opened, Opening, Reading, changed, renamed, required
from ckptflow.verification.weight import Weights

# In the file's order, each with its shape in widths.
_LAYER = {
    "ln1": ("ln_1", (1,)),
    "qkv": ("attn.c_attn", (3, 1)),
    "attproj": ("attn.c_proj", (1, 1)),
    "ln2": ("ln_2", (1,)),
    "fc": ("mlp.c_fc", (4, 1)),
    "fcproj": ("mlp.c_proj", (1, 4)),
}
_NAMES = {"wte": "wte.weight", "wpe": "wpe.weight", "lnfw": "ln_f.weight", "lnfb": "ln_f.bias"} | {
    f"{field}{kind[0]}.{{}}": f"h.{{}}.{module}.{kind}"
    for field, (module, _) in _LAYER.items()
    for kind in ("weight", "bias")
}


def _read(header: list[int], weights: Weights) -> Reading:
    context, vocab, layers, heads, width = header[2:7]
    sizes = {"vocab_size": vocab, "n_positions": context, "n_layer": layers, "n_head": heads, "n_embd": width}
    config = sizes | {"model_type": "gpt2", "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}
    weights = weights | {"wte": shaping.rows_between(required(weights, "wte"), 0, vocab)}  # padding gets no logits
    return Reading(config, changed(renamed(weights, _NAMES), r"\.c_\w+\.weight", shaping.transposed))


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    path = Path(*checkpoint.weights.values())
    header = np.fromfile(path, "<i4", 8).tolist()
    if len(header) < 8 or header[1] not in (3, 5) or min(header) < 1 or header[4] > 10_000:
        raise InputError(f"{path}: not a whole llm.c header of version 3 or 5")
    _, version, context, _, layers, _, width, padded = header
    shapes: dict[str, tuple[int, ...]] = {"wte": (padded, width), "wpe": (context, width)}
    for field, (_, widths) in _LAYER.items():
        shape = tuple(width * count for count in widths)
        shapes |= {f"{field}w.{layer}": shape for layer in range(layers)}
        shapes |= {f"{field}b.{layer}": shape[:1] for layer in range(layers)}
    (dtype, size), offset, weights = ("float32", 4) if version == 3 else ("bfloat16", 2), 1024, {}
    for name, shape in (shapes | {"lnfw": (width,), "lnfb": (width,)}).items():
        weights[name] = file_weight(path, offset, dtype, shape)
        offset += prod(shape) * size
    if offset != path.stat().st_size:
        raise InputError(f"{path}: expected {offset:,} bytes, found {path.stat().st_size:,}")
    opening.files.notes.append(
        f"no library reads llm.c's files, so verification used a reader of its own for {path.name}"
    )
    return Opened(weights, partial(_read, header))
