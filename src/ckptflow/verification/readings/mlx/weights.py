"""Undoes the `sanitize` step, by which mlx-lm's models rename and rearrange transformers' tensors."""

import re
from collections.abc import Callable

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import changed, required
from ckptflow.verification.readings.experts import transposed_experts
from ckptflow.verification.weight import Weight, Weights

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


def _channels_first(kernel: Weight) -> Weight:
    if kernel.shape[2:] != (1,):
        raise MismatchError(f"a convolution's kernel has shape {list(kernel.shape)}, not MLX's [channels, taps, 1]")
    return shaping.reshaped(kernel, kernel.shape[0], 1, kernel.shape[1])


def lfm2(weights: Weights) -> Weights:
    return changed(weights, r"conv\.weight$", _channels_first)


def qwen_hybrid(weights: Weights) -> Weights:
    shifted = r"(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$"
    weights = changed(weights, shifted, lambda weight: shaping.mapped(weight, lambda values: values - 1))
    return changed(weights, r"conv1d\.weight$", _channels_first)


def gemma4(weights: Weights) -> Weights:
    return _substituted(weights, r"\.experts\.switch_glu\.", ".switch_mlp.")


def deepseek(weights: Weights) -> Weights:
    """Each head's share of `kv_b_proj` is two matrices, of which the keys' is transposed."""
    found = dict(weights)
    for owner in (name.removesuffix("embed_q.weight") for name in weights if name.endswith(".embed_q.weight")):
        keys, values = found.pop(f"{owner}embed_q.weight"), required(found, f"{owner}unembed_out.weight")
        found[f"{owner}kv_b_proj.weight"] = shaping.latent_heads(keys, values)
        del found[f"{owner}unembed_out.weight"]
    return found


def gpt_oss(weights: Weights) -> Weights:
    return transposed_experts(weights, shaping.alternating)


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
