"""mlx-lm's quantised folders, with the tensors that it rearranges put back as transformers has them."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from ckptflow.containers.stored import Count
from ckptflow.records.documents import as_type
from ckptflow.values.names import EXPERT_MATRICES, is_conv1d
from ckptflow.values.quantised.entries import Entries
from ckptflow.values.quantised.floats import MXFP4_BLOCK, mxfp4
from ckptflow.values.tensors import Dequantised, Joined, Packed, Part, Selected, Tensor, Transposed

_EXPERTS = re.compile(r"(?P<owner>.+)\.switch_mlp\.(?P<matrix>gate_proj|up_proj|down_proj)\.weight")
_PREFIXES = {
    "gpt2": {"model.": "transformer."},
    "gpt_neox": {"model.h.": "gpt_neox.layers.", "model.embed_out": "embed_out", "model.": "gpt_neox."},
}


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


def _each_expert(tensor: Tensor) -> list[Tensor]:
    experts, rows, _ = tensor.shape
    return [Selected(tensor, expert * rows, ((rows, 1),)) for expert in range(experts)]


def _experts(model_type: str, owner: str, matrix: str, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    tensor = tensors[f"{owner}.switch_mlp.{matrix}.weight"]
    up = tensors.get(f"{owner}.switch_mlp.up_proj.weight")
    if not model_type.startswith("granitemoe"):
        name = EXPERT_MATRICES[owner.endswith("block_sparse_moe")][EXPERT_MATRICES[0].index(matrix)]
        yield from ((f"{owner}.experts.{n}.{name}.weight", expert) for n, expert in enumerate(_each_expert(tensor)))
    elif matrix == "down_proj":
        yield f"{owner}.output_linear.weight", tensor
    elif matrix == "gate_proj" and up and up.shape == tensor.shape:
        experts, rows, columns = tensor.shape
        halves = [half for pair in zip(_each_expert(tensor), _each_expert(up), strict=True) for half in pair]
        parts = tuple(Part(half, n * rows) for n, half in enumerate(halves))
        yield f"{owner}.input_linear.weight", Joined((experts, 2 * rows, columns), parts)


def read(entries: Entries) -> None:
    entries.weights = {f"{module}.weight": _weight(entries, module) for module in entries.stems(".scales")}


def as_transformers(entries: Entries, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    model_type = str(entries.config.get("model_type"))
    prefixes = _PREFIXES.get(model_type, {})
    for name, tensor in tensors.items():
        if (match := _EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
            found.update(_experts(model_type, match["owner"], match["matrix"], tensors))
        elif len(tensor.shape) > 2:  # such a model may have had its norms shifted too
            raise entries.unsupported(f"MLX, in a layout of its own for {model_type} (as {name} shows)")
        else:
            prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
            is_turned = len(tensor.shape) == 2 and is_conv1d(name, entries.config)
            found[prefixes.get(prefix, "") + name.removeprefix(prefix)] = Transposed(tensor) if is_turned else tensor
    return found
