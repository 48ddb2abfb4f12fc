"""mlx-lm's quantised folders, with the tensors that it rearranges put back as transformers has them."""

import re
from typing import Literal

import msgspec

from ckptflow.containers.stored import Count
from ckptflow.records.documents import as_type
from ckptflow.values.names import EXPERT_MATRICES
from ckptflow.values.quantised.entries import Entries
from ckptflow.values.quantised.floats import MXFP4_BLOCK, mxfp4
from ckptflow.values.tensors import Dequantised, Packed, Selected, Tensor

_EXPERTS = re.compile(r"(?P<owner>.+)\.switch_mlp\.(?P<matrix>gate_proj|up_proj|down_proj)\.weight")


class _Settings(msgspec.Struct):
    group_size: Count
    bits: Literal[2, 3, 4, 5, 6, 8]
    mode: str = "affine"


def _weight(entries: Entries, module: str) -> Tensor:
    own = entries.settings.get(module)
    settings = as_type(own if isinstance(own, dict) else entries.settings, _Settings, entries.config_path)
    words = entries.take_matrix(f"{module}.weight", ["uint32"])
    shape = (*words.shape[:-1], words.shape[-1] * 32 // settings.bits)
    grid = (*shape[:-1], shape[-1] // settings.group_size)
    if shape[-1] % settings.group_size:
        raise entries.misfit(module, f"groups of {settings.group_size} do not fill its {shape[-1]} columns")
    if (settings.mode, settings.bits, settings.group_size) == ("mxfp4", 4, MXFP4_BLOCK):
        return mxfp4(entries.dtype, shape, words, entries.take(f"{module}.scales", ["uint8"], grid))
    if settings.mode != "affine":
        raise entries.unsupported(f"MLX's {settings.mode} mode")
    scales, biases = (entries.take(f"{module}.{part}", shape=grid) for part in ("scales", "biases"))
    codes = Packed(words, settings.bits)
    return Dequantised("mlx", entries.dtype, shape, codes, "uint8", scales, (1, settings.group_size), biases=biases)


def read(entries: Entries) -> None:
    entries.weights = {f"{module}.weight": _weight(entries, module) for module in entries.stems(".scales")}


def as_transformers(entries: Entries, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For an architecture that has no declaration. mlx-lm stacks its experts, and otherwise rarely rearranges it."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if (match := _EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
            owner, (experts, rows, _) = match["owner"], tensor.shape
            matrix = EXPERT_MATRICES[owner.endswith("block_sparse_moe")][EXPERT_MATRICES[0].index(match["matrix"])]
            for expert in range(experts):
                found[f"{owner}.experts.{expert}.{matrix}.weight"] = Selected(tensor, expert * rows, ((rows, 1),))
        elif len(tensor.shape) > 2:  # such a model may have had its norms shifted too
            raise entries.unsupported(f"MLX, in a layout of its own for this architecture (as {name} shows)")
        else:
            found[name] = tensor
    return found
