"""Undoes the `sanitize` step, by which mlx-lm's models rename and rearrange transformers' tensors."""

import re
from collections.abc import Callable

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import changed, required
from ckptflow.verification.weight import Weights

_EXPERTS = re.compile(r"(?P<owner>.+)\.switch_mlp\.(?P<matrix>gate|up|down)_proj\.weight")


def as_they_are(weights: Weights) -> Weights:
    return weights


def _substituted(weights: Weights, pattern: str, replacement: str) -> Weights:
    return {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}


def gptj(weights: Weights) -> Weights:
    return _substituted(weights, r"^model\.", "transformer.")


def gpt2(weights: Weights) -> Weights:
    return changed(gptj(weights), r"\.c_\w+\.weight", shaping.transposed)


def gpt_neox(weights: Weights) -> Weights:
    weights = _substituted(_substituted(weights, r"^model\.h\.", "model.layers."), r"^model\.(?=embed_out)", "")
    return _substituted(weights, r"^model\.", "gpt_neox.")


def for_transformers(weights: Weights, undo: Callable[[Weights], Weights]) -> Weights:
    """`undo` is for what one model file does of its own. Experts get the names that they have in memory."""
    weights, found = undo(weights), Weights()
    for name, weight in weights.items():
        if not (match := _EXPERTS.fullmatch(name)):
            found[name] = weight
        elif match["matrix"] == "down":
            found[f"{match['owner']}.experts.down_proj"] = weight
        elif match["matrix"] == "gate":
            up = required(weights, f"{match['owner']}.switch_mlp.up_proj.weight")
            found[f"{match['owner']}.experts.gate_up_proj"] = shaping.fused_experts(weight, up)
    return found
