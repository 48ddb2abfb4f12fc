"""Stacked experts, for the classes that hold them transposed."""

import re
from collections.abc import Callable

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import required
from ckptflow.verification.weight import Weight, Weights


def transposed_experts(
    weights: Weights, gate_and_up: Callable[[Weight, Weight], Weight] = shaping.fused_experts
) -> Weights:
    """From `experts.{gate,up,down}_proj.*` to [experts, in, out], with any biases under names of their own."""
    found = {}
    for name, weight in weights.items():
        if not (match := re.fullmatch(r"(.+\.experts)\.(gate|up|down)_proj\.(weight|bias)", name)):
            found[name] = weight
        elif match[2] != "up":
            owner, matrix, kind = match.groups()
            if matrix == "gate":
                matrix, weight = "gate_up", gate_and_up(weight, required(weights, f"{owner}.up_proj.{kind}"))
            suffix, weight = ("_bias", weight) if kind == "bias" else ("", shaping.transposed(weight))
            found[f"{owner}.{matrix}_proj{suffix}"] = weight
    return found
