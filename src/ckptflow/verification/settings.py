"""Compares the hyper-parameters that each side's own program would read."""

import math
from collections.abc import Iterator

from ckptflow.verification.networks.base import Rope, Settings

RELATIVE = 1e-6  # GGUF keeps reals in float32
_EXACT = ("width", "layers", "heads", "head_dim", "context", "activation", "attention_scaling", "rope_beyond_context")


def _rope_error(ours: Rope | None, theirs: Rope | None) -> float:
    if not ours or not theirs or ours.frequencies.shape != theirs.frequencies.shape:
        return 0.0 if ours is theirs else math.inf
    return max(float((theirs.frequencies / ours.frequencies - 1).abs().max()), abs(theirs.gain / ours.gain - 1))


def same_rope(ours: Rope | None, theirs: Rope | None) -> bool:
    return _rope_error(ours, theirs) <= RELATIVE


def folded_eps(source: Settings, converted: Settings, scale: float) -> float | None:
    """The eps that scaling by a power of two amounts to, if that is the nearest one to the source's but not it."""
    eps = converted.eps / scale**2
    return eps if not math.isclose(eps, source.eps, rel_tol=RELATIVE) and 0.5 <= eps / source.eps <= 2 else None


def setting_differences(source: Settings, converted: Settings, eps: float) -> Iterator[str]:
    """`eps` is the one that the converted model should state."""
    for field in _EXACT:
        if getattr(source, field) != getattr(converted, field):
            yield f"{field} is {getattr(converted, field)}, but the source has {getattr(source, field)}"
    if converted.vocab < source.vocab:
        yield f"the vocabulary has {converted.vocab} rows, but the source has {source.vocab}"
    if not math.isclose(converted.eps, eps, rel_tol=RELATIVE):
        yield f"eps is {converted.eps:g}, but should be {eps:g}"
    if not same_rope(source.rope, converted.rope):
        error = _rope_error(source.rope, converted.rope)
        yield f"RoPE frequencies differ by a relative {error:.3g}, against a tolerance of {RELATIVE:g}"
    ours, theirs = (
        {n: size for n, size in side.windows.items() if size < source.context} for side in (source, converted)
    )
    if ours != theirs:
        yield f"sliding windows by layer are {theirs}, but the source has {ours}"
