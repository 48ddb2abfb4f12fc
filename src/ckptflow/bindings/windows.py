"""The ways in which configs say which layers have a sliding window, or no RoPE."""

import operator
from collections.abc import Callable, Iterator

import msgspec

from ckptflow.bindings.keys import Config, Key, KeyRow, Require, UnhandledError
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING, LayerType


def full_every(period: int, settings: Settings, others: LayerType = SLIDING) -> tuple[LayerType, ...]:
    """A full layer at the end of each period. Sliding layers without a window are full too."""
    if others == SLIDING and not settings["attention.window"]:
        others = FULL
    return tuple(others if (layer + 1) % period else FULL for layer in range(settings["layers"]))


class Period(Key):
    """A key that gives the period of `full_every`."""

    def __init__(self, name: str, usual: int, others: LayerType = SLIDING) -> None:
        self._usual, self._others = usual, others
        super().__init__(name, "layer_types", default=usual, kind=Count, read=self._types, write=self._period)

    def _types(self, period: int, settings: Settings) -> tuple[LayerType, ...]:
        return full_every(period, settings, self._others)

    def _period(self, types: tuple[LayerType, ...], settings: Settings) -> int:
        first = types.index(FULL) + 1 if FULL in types else max(self._usual, len(types) + 1)
        return first if types == self._types(first, settings) else self._usual


class GgufPeriod(Period):
    """llama.cpp aborts unless it has layers of both kinds, so only such a period is ever written."""

    def __init__(self, usual: int, others: LayerType = SLIDING) -> None:
        super().__init__("attention.sliding_window_pattern", usual, others)

    def read(self, config: Config, settings: Settings) -> None:
        is_passed_over = isinstance(config.get(self.name), list)  # llama.cpp's converter writes one, which it ignores
        super().read({} if is_passed_over else config, settings)

    def _period(self, types: tuple[LayerType, ...], settings: Settings) -> int:
        period = super()._period(types, settings)
        return period if 1 < period <= len(types) else min(self._usual, len(types))

    def obstacles(self, settings: Settings) -> Iterator[str]:
        if settings["layers"] == 1:
            yield "num_hidden_layers is 1, and llama.cpp needs a layer with a window and one without"


# For a class that makes its sliding mask whether or not a layer uses it.
HF_WINDOW = Key("sliding_window", "attention.window", write=lambda window, settings: window or settings["context"])


def gguf_window(*, default: int | None = None, is_optional: bool = False) -> Key:
    """Where the graph always has a window, one as long as the context stands for none."""

    def write(window: int | None, settings: Settings) -> int | None:
        if window and SLIDING in settings["layer_types"]:
            return window
        return None if is_optional else int(settings["context"])

    return Key("attention.sliding_window", "attention.window", default=default, write=write)


def needs_layers_of(*kinds: LayerType) -> Require:
    """For a graph of llama.cpp's that aborts when one of its caches has no layer."""

    def check(settings: Settings) -> str | None:
        missing = [kind for kind in kinds if kind not in settings["layer_types"]]
        return f"layer_types has no {missing[0]}, without which llama.cpp does not run" if missing else None

    return Require("layer types", check)


class LayerTypes(Key):
    """transformers' list, which wins over the keys before it."""

    def __init__(self, *handled: LayerType) -> None:
        def checked(types: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
            if odd := set(types) - set(handled or (FULL, SLIDING)):
                raise UnhandledError(f"layer_types has {min(odd)!r:.80}, which is not handled for this architecture")
            return types

        super().__init__("layer_types", "layer_types", kind=tuple[str, ...], read=checked)


class _QwenKeys(msgspec.Struct):
    use_sliding_window: bool | None = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28


class QwenWindow(KeyRow):
    """A switch, and a layer's number from which `has_window` tells whether another has the window."""

    name, names = "sliding_window", _QwenKeys.__struct_fields__
    carries = {"attention.window": "sliding_window"}

    def __init__(self, has_window: Callable[[int, int], bool] = operator.ge) -> None:
        self._has_window = has_window

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _QwenKeys, self.name)
        if keys.use_sliding_window and keys.sliding_window:
            settings["attention.window"] = keys.sliding_window
            flags = (self._has_window(layer, keys.max_window_layers) for layer in range(settings["layers"]))
            settings["layer_types"] = tuple(SLIDING if flag else FULL for flag in flags)

    def write(self, settings: Settings) -> Config:
        types = settings["layer_types"]
        window = settings["attention.window"] if SLIDING in types else None
        first = types.index(SLIDING) if window else len(types)
        return msgspec.structs.asdict(_QwenKeys(bool(window), window, first))


def last_of_every(period: int, settings: Settings) -> tuple[int, ...]:
    return tuple(range(period - 1, settings["layers"], period))


def _nope_layers(flags: list[int], settings: Settings) -> tuple[int, ...]:
    if not flags:
        return tuple(settings["nope_layers"])
    return tuple(layer for layer, has_rope in enumerate(flags[: settings["layers"]]) if not has_rope)


HF_NOPE_LAYERS = (
    Key(
        "no_rope_layer_interval",
        "nope_layers",
        default=4,
        kind=Count,
        read=last_of_every,
        write=lambda layers, settings: layers[0] + 1 if layers else settings["layers"] + 1,
    ),
    Key(
        "no_rope_layers",  # despite its name, 1 for each layer that has RoPE
        "nope_layers",
        kind=list[int],
        called="no_rope_layers (or no_rope_layer_interval)",
        read=_nope_layers,
        write=lambda layers, settings: [int(layer not in layers) for layer in range(settings["layers"])],
    ),
)
