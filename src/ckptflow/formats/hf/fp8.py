"""compressed-tensors' FP8_DYNAMIC: which tensors are quantised, and the config that tells a loader so."""

import re
from collections.abc import Iterable, Iterator
from itertools import product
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
_IN_A_LAYER = re.compile(r"\d+\.(?!router|shared\.router)")  # of canonical names
_FUSED_EXPERTS = re.compile(r"(?P<owner>.*layers\.(?P<layer>\d+)\..*experts)\.(?P<matrices>gate_up|down)_proj")
# These may be saved with their experts fused, but transformers loads FP8 experts for them from a matrix for each.
_TAKE_EXPERTS_APART = ("qwen3_5_moe", "qwen3_5_moe_text", "llama4", "llama4_text")


def _sources(views: Iterable[View]) -> set[str]:
    return {piece.tensor for view in views for piece in view.pieces}


def _is_matrix(tensor: Planned) -> bool:
    return len(tensor.view.shape) == 2 and tensor.name.endswith(".weight")


def _with_experts_apart(model: Model, tensors: list[Planned]) -> Iterator[Planned]:
    assert model.spec
    in_spec = _sources(model.tensors.values())
    for tensor in tensors:
        if not (match := _FUSED_EXPERTS.fullmatch(tensor.name)) or not _sources([tensor.view]) <= in_spec:
            yield tensor
            continue
        for expert, matrix in product(range(model.spec.experts.count), match["matrices"].split("_")):
            view = model.tensors[f"{match['layer']}.experts.{expert}.{matrix}.weight"]
            yield replace(tensor, name=f"{match['owner']}.{expert}.{matrix}_proj.weight", view=view)


def _linear_layers(model: Model, tensors: list[Planned]) -> set[str]:
    """The text model's, without its head and routers."""
    in_layers = _sources(view for name, view in model.tensors.items() if _IN_A_LAYER.match(name))
    return {tensor.name for tensor in tensors if _is_matrix(tensor) and _sources([tensor.view]) <= in_layers}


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
        f"the experts, {share:.0%} of the weights, are not quantised: "
        "transformers loads this architecture's experts only fused, and then without scales"
    ]


def quantised(
    index: Index, config: Config, tensors: list[Planned], scale_dtype: str
) -> tuple[list[Planned], Config, list[str]]:
    """The tensors with their linear layers in FP8, the `quantization_config` for them, and notes."""
    _refuse_without_linear_layers(index)
    model = index.model
    if config["model_type"] in _TAKE_EXPERTS_APART:
        tensors = list(_with_experts_apart(model, tensors))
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
