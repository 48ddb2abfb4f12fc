"""RoPE scaling in GGUF: linear and yarn are keys, but llama3's is a tensor of divisors."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from ckptflow.bindings.keys import Config, KeyRow, UnhandledError, implied
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings
from ckptflow.spec.rope import Linear, Llama3, Yarn

DIVISORS = "rope_freqs.weight"
_THEIR_SCALING = implied("rope_scaling")


class _Keys(msgspec.Struct, omit_defaults=True):
    kind: str | None = field(name="rope.scaling.type", default=None)
    factor: Real | None = field(name="rope.scaling.factor", default=None)
    original: Count | None = field(name="rope.scaling.original_context_length", default=None)


def _divisors(scaling: Llama3, settings: Settings) -> tuple[float, ...]:
    low, high, original = scaling.low_freq_factor, scaling.high_freq_factor, scaling.original_max_position_embeddings
    frequencies = (settings["rope.theta"] ** (-n / settings["rope.dim"]) for n in range(0, settings["rope.dim"], 2))
    turns = (original * frequency / math.tau for frequency in frequencies)
    blends = (0 if turn <= low else 1 if turn >= high else (turn - low) / (high - low) for turn in turns)
    return tuple(1 / (blend + (1 - blend) / scaling.factor) for blend in blends)


def _scaling_of(divisors: Sequence[float], settings: Settings) -> Llama3:
    """The llama3 scaling that gives these divisors: the bands of LLaMA 3 or 4, at whichever original context fits."""
    if 2 * len(divisors) == settings["rope.dim"] > 0 and math.isfinite(divisors[-1]):
        for original, high in product((8192, *(2**n for n in range(2, 21))), (4.0, 1.0)):
            scaling = Llama3(max(1.0, divisors[-1]), 1.0, high, original)
            pairs = zip(divisors, _divisors(scaling, settings), strict=True)
            if all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs):
                return scaling
    raise UnhandledError(f"{DIVISORS} is not a llama3 RoPE scaling that other formats can state")


class RopeScaling(KeyRow):
    """`has_divisors` says that llama.cpp's graph for the architecture takes the tensor."""

    name = "rope.scaling"

    def __init__(self, *, has_divisors: bool = False) -> None:
        self._has_divisors = has_divisors
        self.names = (*_Keys.__struct_encode_fields__, *([DIVISORS] if has_divisors else []))

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _Keys, self.name)
        if keys.kind not in (None, "none", "linear", "yarn"):
            raise UnhandledError(f"rope.scaling.type {keys.kind!r} is not handled")
        factor = None if keys.kind == "none" else keys.factor
        if DIVISORS in config and factor not in (None, 1):
            raise UnhandledError(f"it holds two RoPE scalings, rope.scaling.type and {DIVISORS}")
        if DIVISORS in config:
            settings["rope.scaling"] = config.get(_THEIR_SCALING) or _scaling_of(config[DIVISORS], settings)
        elif factor and keys.kind == "yarn":
            settings["rope.scaling"] = Yarn(factor, keys.original or settings["context"])
        elif factor:
            settings["rope.scaling"] = Linear(factor)

    def write(self, settings: Settings) -> Config:
        match settings["rope.scaling"]:
            case Linear(factor):
                return dict(msgspec.to_builtins(_Keys("linear", factor)))
            case Yarn(factor, original):
                return dict(msgspec.to_builtins(_Keys("yarn", factor, original)))
            case Llama3() as scaling if self._has_divisors:
                return {DIVISORS: _divisors(scaling, settings), _THEIR_SCALING: scaling}
        return {}


class YarnKey(KeyRow):
    """A key for more of yarn than every graph reads. `read` gives the fields that its value sets."""

    def __init__(
        self,
        name: str,
        read: Callable[[Any], Config],
        write: Callable[[Yarn], Any],
        default: Any = None,
        kind: Any = float,
    ) -> None:
        self.name, self.names = f"rope.scaling.{name}", (f"rope.scaling.{name}",)
        self._read, self._write, self._default, self._kind = read, write, default, kind

    def read(self, config: Config, settings: Settings) -> None:
        value = config.get(self.name, self._default)
        if isinstance(yarn := settings["rope.scaling"], Yarn) and value is not None:
            settings["rope.scaling"] = replace(yarn, **self._read(as_type(value, self._kind, self.name)))

    def write(self, settings: Settings) -> Config:
        value = self._write(yarn) if isinstance(yarn := settings["rope.scaling"], Yarn) else None
        return {} if value is None else {self.name: value}
