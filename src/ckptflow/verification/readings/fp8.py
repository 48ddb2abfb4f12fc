"""An FP8 result as its loader takes it: the config, not the files, decides which modules expect a scale."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from ckptflow.errors import some
from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.experts import transposed_experts
from ckptflow.verification.weight import Weight, Weights

_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts\.)(\d+)\.((?:gate|up|down)_proj\.weight)")


def _is_among(patterns: Iterable[str], name: str, module: object) -> bool:
    """compressed-tensors matches a regular expression, a module's name or the name of one of its classes."""
    exact = {name, *(kind.__name__ for kind in type(module).__mro__)}
    return any(re.match(pattern[3:], name) if pattern.startswith("re:") else pattern in exact for pattern in patterns)


def with_fused_experts(weights: Weights) -> Weights:
    """Under compressed-tensors, transformers gives Llama 4 a module for each expert. Its plain model has them fused."""
    others, experts = {}, defaultdict[str, dict[int, Weight]](dict)
    for name, weight in weights.items():
        if match := _LLAMA4_EXPERT.fullmatch(name):
            experts[match[1] + match[3]][int(match[2])] = weight
        else:
            others[name] = weight
    stacks = {name: shaping.stacked([found[n] for n in sorted(found)]) for name, found in experts.items()}
    return others | transposed_experts(stacks)


def _check_targets(config: dict[str, Any], stored: Weights, model: Any) -> None:
    """Raises unless the modules of transformers' `model` that the config quantises are those stored in FP8.

    transformers gives a module that finds no scale an uninitialised one, and casts FP8 that no module expects.
    """
    from ckptflow.verification.network.loading import load  # imports transformers, which takes seconds

    settings = config["quantization_config"]
    (scheme,) = settings["config_groups"].values()
    inputs = scheme.get("input_activations")
    if inputs and not inputs.get("dynamic"):
        raise MismatchError("quantization_config has fixed scales for the activations, which cannot be checked")
    loaded, _ = load(model, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}, stored)
    expected = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if _is_among(scheme.get("targets") or (), name, module)
        and not _is_among(settings.get("ignore") or (), name, module)
    }
    found = {name for name, weight in loaded.items() if weight.dtype == "fp8"}
    if plain := sorted(expected.intersection(loaded) - found):
        raise MismatchError(f"quantization_config does not ignore {some(plain)}, which are not quantised")
    if unexpected := sorted(found - expected):
        raise MismatchError(f"quantization_config does not target {some(unexpected)}, which are quantised")


def reading(config: dict[str, Any], stored: Weights, weights: Weights) -> Reading:
    """Of a Hugging Face result, whether or not it is in FP8. `weights` are the `stored` ones or the planned ones."""
    if not any(weight.dtype == "fp8" for weight in stored.values()):
        return Reading(config, weights)
    return Reading(
        config, with_fused_experts(weights), adjust=partial(_check_targets, config, with_fused_experts(stored))
    )
