"""compressed-tensors' FP8_DYNAMIC: which tensors are quantised, and the config that tells a loader so."""

import re
from collections.abc import Iterable
from math import prod

from msgspec.structs import replace

from ckptflow.bindings.keys import Config
from ckptflow.encodings.entries import FP8
from ckptflow.errors import RefusalError
from ckptflow.plan.index import Index, Model
from ckptflow.plan.output import Planned
from ckptflow.plan.precision import notes_on_rounding_twice
from ckptflow.plan.view import View

_EIGHT_BITS = {"num_bits": 8, "type": "float", "symmetric": True}
_SCHEME = {
    "targets": ["Linear"],
    "weights": _EIGHT_BITS | {"strategy": "channel", "dynamic": False},
    "input_activations": _EIGHT_BITS | {"strategy": "token", "dynamic": True},
    "output_activations": None,
    "format": "float-quantized",
}
_IN_A_LAYER = re.compile(r"\d+\.(?!router)")  # of canonical names


def _sources(views: Iterable[View]) -> set[str]:
    return {piece.tensor for view in views for piece in view.pieces}


def _is_matrix(tensor: Planned) -> bool:
    return len(tensor.view.shape) == 2 and tensor.name.endswith(".weight")


def _linear_layers(model: Model, tensors: list[Planned]) -> set[str]:
    """The text model's, without its head, routers and the gate of a shared expert, which is one row."""
    in_layers = _sources(view for name, view in model.tensors.items() if _IN_A_LAYER.match(name))
    matrices = (tensor for tensor in tensors if _is_matrix(tensor) and tensor.view.shape[0] > 1)
    return {tensor.name for tensor in matrices if _sources([tensor.view]) <= in_layers}


def _ignored(name: str, is_in_spec: bool) -> str:
    """A loader matches its own names for the modules, which may begin otherwise than the stored ones."""
    module = name.removesuffix(".weight")
    if is_in_spec:
        tail = re.sub(r".*\.\d+\.|.*\.", "", module, count=1)
        return rf"re:(.*\.)?{re.escape(tail)}$"
    tower = re.sub(r"^(model\.|language_model\.)*([^.]+(\.\d+)?).*", r"\2", module)
    return rf"re:((model|language_model)\.)*{re.escape(tower)}(\.|$)"


def _refuse_without_linear_layers(index: Index) -> None:
    model, place = index.model, index.source.checkpoint.place
    if model.undeclared:
        raise RefusalError(
            f"{place}: fp8 needs to know which tensors are linear layers, and for this model it does not: "
            f"{model.undeclared.reason}. Ask for bfloat16 or another float dtype"
        )
    if model.architecture == "gpt2":
        raise RefusalError(
            f"{place}: fp8 quantises linear layers, and transformers builds GPT-2 of Conv1D layers instead. "
            "For 8 bits, ask for q8_0 in gguf or for 8bit in mlx"
        )


def _note_on_fused_experts(model: Model, tensors: list[Planned]) -> list[str]:
    experts = _sources(view for name, view in model.tensors.items() if ".experts." in name)
    fused = (tensor.view for tensor in tensors if len(tensor.view.shape) == 3 and _sources([tensor.view]) & experts)
    if not (share := sum(prod(view.shape) for view in fused) / sum(prod(tensor.view.shape) for tensor in tensors)):
        return []
    return [
        f"the experts, {share:.0%} of the weights, are not quantised: they are stored fused, "
        "and transformers loads FP8 experts only from a matrix for each"
    ]


def quantised(index: Index, tensors: list[Planned], scale_dtype: str) -> tuple[list[Planned], Config, list[str]]:
    """The tensors with their linear layers in FP8, the `quantization_config` for them, and notes."""
    _refuse_without_linear_layers(index)
    model = index.model
    linear, in_spec = _linear_layers(model, tensors), _sources(model.tensors.values())
    kept = (tensor for tensor in tensors if _is_matrix(tensor) and tensor.name not in linear)
    ignored = {_ignored(tensor.name, _sources([tensor.view]) <= in_spec) for tensor in kept}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": _SCHEME},
        "ignore": ["lm_head", *sorted(ignored | {_ignored("lm_head", True)})],  # a tied head is not stored
        "kv_cache_scheme": None,
    }
    tensors = [replace(t, dtype=FP8, scale_dtype=scale_dtype) if t.name in linear else t for t in tensors]
    notes = notes_on_rounding_twice(model, (tensor for tensor in tensors if tensor.name in linear))
    return tensors, settings, notes + _note_on_fused_experts(model, tensors)
