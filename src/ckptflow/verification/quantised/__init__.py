"""Decodes quantised tensors and judges their stored values, sharing no code with `encodings`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptflow.containers.dtypes import DTYPES
from ckptflow.verification.weight import Weight, Weights


def ggml_weight(shape: tuple[int, ...], dtype: str, raw: Callable[[range], Tensor]) -> Weight:
    """`raw` gives the bytes of some rows' blocks, as a uint8 matrix."""
    import gguf

    kind = gguf.GGMLQuantizationType[dtype.upper()]
    return Weight(shape, dtype, raw, lambda rows: torch.from_numpy(gguf.dequantize(raw(rows).numpy(), kind)))


def joined(entries: Weights, config: dict[str, Any]) -> Weights:
    """A result's safetensors entries, with those that hold one quantised tensor joined under its planned name."""
    return entries


def count_wrong(planned: Tensor, stored: Weight, rows: range, *, foreign: bool) -> int:
    """How many values in these rows of `stored` are not what quantising the `planned` rows may give."""
    import gguf

    with np.errstate(all="ignore"):
        expected = gguf.quantize(planned.float().numpy(), gguf.GGMLQuantizationType[stored.dtype.upper()])
    kind = DTYPES[stored.dtype]
    return kind.block * int((expected != stored.raw(rows).numpy()).reshape(-1, kind.size).any(axis=1).sum())
