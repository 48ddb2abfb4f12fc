"""Compares the settings that each side's own program would read, since a short sample may not show them."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from ckptflow.verification.network import Network
from ckptflow.verification.network.rope import Rope

RELATIVE = 1e-6  # GGUF keeps reals in float32

# Each with the names that transformers' config classes have for it.
_COMMON = {
    "width": ("hidden_size",),
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "activation": ("hidden_act", "hidden_activation", "activation_function"),
    "is_causal": ("is_causal",),
}
_EPS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps")
_SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# These act only on large values, so they count even where one side's class has no such field.
_LIMITS = re.compile(r"softcap|soft_cap|clip|clamp|limit")
_TEMPERATURE = "attn_temperature_tuning"  # it acts only on long inputs; some configs say 4 for true
_FINAL_CAP = "final_logit_softcapping"
# The attention's scale is not among these: it may be folded into Q, and it shows in every logit.
_OTHERS = re.compile(
    r"(embedding|residual)_multiplier|logits?_scal|scaling_factor|experts_per_tok|top_?k|n_group|floor_scale|attn_scale"
)


def _first(settings: dict[str, Any], names: tuple[str, ...]) -> Any:
    value = next((settings[name] for name in names if name in settings), None)
    return _SAME_ACTIVATION.get(value, value) if isinstance(value, str) else value


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=RELATIVE)
    return bool(first == second)


def context_of(network: Network) -> int | None:
    context = network.settings.get("max_position_embeddings")
    return context if isinstance(context, int) and context > 0 else None


def folded_eps(source: Network, result: Network, scale: float) -> float | None:
    """The eps that scaling by a power of two amounts to, if that is the nearest one to the source's but not it."""
    wanted, eps = _first(source.settings, _EPS), _first(result.settings, _EPS) / scale**2
    return eps if not _agree(eps, wanted) and 0.5 <= eps / wanted <= 2 else None


def _layer_types(network: Network) -> list[str]:
    return network.settings.get("layer_types") or ["sliding_attention"] * network.layers


def _windows(network: Network, context: int | None) -> dict[int, str]:
    settings, windows = network.settings, {}
    for layer, kind in enumerate(_layer_types(network)):
        if 0 < (size := settings.get(_WINDOW_KEYS.get(kind, "")) or 0) < (context or math.inf):
            windows[layer] = f"{size}" if kind == "sliding_attention" else f"chunks of {size}"
    return windows


def _rope_pairs(source: Network, result: Network) -> list[tuple[Rope | None, Rope | None]]:
    """For each kind of layer."""
    kinds = dict.fromkeys(zip(_layer_types(source), _layer_types(result), strict=False))
    return [
        (source.ropes.get(first) or source.ropes.get(""), result.ropes.get(second) or result.ropes.get(""))
        for first, second in kinds
    ]


def share_ropes(source: Network, result: Network) -> None:
    """At position 131071 the last bit of a frequency would outweigh a wrong eps."""
    for expected, found in _rope_pairs(source, result):
        if expected and found and expected.distance(found) <= RELATIVE:
            found.install(expected.frequencies, expected.gain)


def _rope_by_length(network: Network) -> Any:
    """The part of a RoPE that only a longer input would show."""
    rope = network.settings.get("rope_parameters") or {}
    if rope.get("rope_type") == "dynamic":
        return ["dynamic", rope["factor"]]
    if rope.get("rope_type") == "longrope":
        return ["longrope", rope["original_max_position_embeddings"], rope["long_factor"]]
    return "unchanged"


def _rope_differences(source: Network, result: Network) -> Iterator[str]:
    pairs = _rope_pairs(source, result)
    errors = [a.distance(b) if a and b else 0 if a is b else math.inf for a, b in pairs]
    if far := [error for error in errors if not error <= RELATIVE]:
        yield f"RoPE frequencies differ by a relative {max(far):.3g}, against a tolerance of {RELATIVE:g}"
    if not _agree(expected := _rope_by_length(source), found := _rope_by_length(result)):
        yield f"RoPE for long inputs is {found}, but the source has {expected}"


def _cap_alike(source: Network, result: Network) -> bool:
    """Some classes ignore the soft cap in their config, so this asks the models what they make of a huge score."""
    return _agree(*(float(each.logits(torch.full((1, each.vocab), 1e30))[0, 0]) for each in (source, result)))


def setting_differences(
    source: Network, result: Network, *, context: int | None, eps: float | None, scale: float
) -> Iterator[str]:
    """`context` and `eps`, if given, stand for the source's. `scale` is that of the result's hidden state."""
    expected, found, context = source.settings, result.settings, context or context_of(source)
    pairs = {label: (_first(expected, names), _first(found, names)) for label, names in _COMMON.items()}
    pairs[_TEMPERATURE] = bool(expected.get(_TEMPERATURE)), bool(found.get(_TEMPERATURE))
    pairs["context"] = context, context_of(result)
    for key in sorted(expected.keys() | found.keys()):
        if _LIMITS.search(key) or (_OTHERS.search(key) and key in expected and key in found):
            pairs[key] = expected.get(key) or None, found.get(key) or None
    if all(each.get("n_group") == each.get("topk_group") for each in (expected, found)):
        pairs["n_group"] = pairs["topk_group"] = None, None  # every group is chosen, however many there are
    if not _agree(*pairs.get(_FINAL_CAP, (None, None))) and _cap_alike(source, result):
        del pairs[_FINAL_CAP]
    for label, (wanted, stated) in pairs.items():
        if not _agree(wanted, stated):
            yield f"{label} is {stated}, but the source has {wanted}"
    if (eps := eps or _first(expected, _EPS)) and not _agree(eps * scale**2, stated := _first(found, _EPS) or 0):
        yield f"eps is {stated:g}, but should be {eps * scale**2:g}"
    yield from _rope_differences(source, result)
    if (wanted := _windows(source, context)) != (stated := _windows(result, context)):
        yield f"sliding windows by layer are {stated}, but the source has {wanted}"
