"""Undoes the `sanitize` step by which mlx-lm's models rename and rearrange transformers' tensors."""

import re
from typing import Any

from ckptflow.verification import shaping
from ckptflow.verification.weight import Weights


def for_transformers(config: dict[str, Any], found: Weights) -> Weights:
    model_type, weights = config.get("model_type"), {}
    for name, weight in found.items():
        owner, is_experts, matrix = name.partition(".switch_mlp.")
        if model_type == "gpt2":
            is_linear = ".c_" in name and len(weight.shape) == 2
            weights[name.removeprefix("model.")] = shaping.transposed(weight) if is_linear else weight
        elif model_type == "gpt_neox":
            weights[re.sub(r"^h\.", "layers.", name.removeprefix("model."))] = weight
        elif not is_experts:
            weights[name] = weight
        elif matrix == "gate_proj.weight":
            up = found[f"{owner}.switch_mlp.up_proj.weight"]
            weights[f"{owner}.experts.gate_up_proj"] = shaping.fused_experts(weight, up)
        elif matrix == "down_proj.weight":
            weights[f"{owner}.experts.down_proj"] = weight
    return weights
