"""RoPE scaling in GGUF: linear and yarn are keys, but llama3's is a tensor of divisors."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.families import Hyper, Llama
from ckptflow.families.llama import llama3_scaling
from ckptflow.formats import obstacles as lacks
from ckptflow.plan.view import View

DIVISORS = "rope_freqs.weight"
_YARN_KEYS = ("rope_type", "factor", "original_max_position_embeddings", "finetuned")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def obstacles(hyper: Llama, architecture: str) -> Iterator[str]:
    yield from lacks.rope_types(hyper, "linear", "yarn", *(["llama3"] if architecture == "llama" else []))
    if hyper.rope_type == "yarn":
        for key, value in hyper.rope_scaling.items():
            if key not in _YARN_KEYS:
                yield from lacks.fixed(f"rope_scaling.{key}", value, _YARN_DEFAULTS.get(key))


def _frequencies(theta: float, head_dim: int) -> list[float]:
    return [theta ** (-n / head_dim) for n in range(0, head_dim, 2)]


def _divisors(scaling: dict[str, Any], theta: float, head_dim: int) -> tuple[float, ...]:
    low, high, original = (
        scaling[k] for k in ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    )
    blends = (min(1, max(0, (original * f / math.tau - low) / (high - low))) for f in _frequencies(theta, head_dim))
    return tuple(1 / (blend + (1 - blend) / scaling["factor"]) for blend in blends)


def tensors(hyper: Hyper) -> dict[str, View]:
    if not isinstance(hyper, Llama) or hyper.rope_type != "llama3":
        return {}
    divisors = _divisors(hyper.rope_scaling, hyper.rope_theta, hyper.head_dim)
    return {DIVISORS: View((len(divisors),), constant=divisors)}


def from_keys(path: Path, kind: str | None, factor: float | None, original: int) -> dict[str, Any]:
    if kind == "none" or factor in (None, 1):
        return {}
    if kind in (None, "linear"):
        return {"rope_type": "linear", "factor": factor}
    if kind == "yarn":
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    raise InputError(f"{path}: rope.scaling.type {kind!r} is not handled")


def from_divisors(stored: Stored, theta: float, head_dim: int) -> dict[str, Any]:
    """The llama3 scaling that gives these divisors: LLaMA's own bands, at whichever original context fits."""
    if stored.dtype == "float32" and stored.shape == (head_dim // 2,) and head_dim > 1:
        with Path(stored.path).open("rb") as file:
            file.seek(stored.offset)
            found = struct.unpack(f"<{head_dim // 2}f", file.read(2 * head_dim))
        for original in (8192, *(2**n for n in range(2, 21))):
            scaling = llama3_scaling(max(1.0, found[-1]), original=original)
            pairs = zip(found, _divisors(scaling, theta, head_dim), strict=True)
            if all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs) and math.isfinite(found[-1]):
                return scaling
    raise InputError(f"{stored.path}: {DIVISORS} is not a llama3 RoPE scaling that other formats can state")
