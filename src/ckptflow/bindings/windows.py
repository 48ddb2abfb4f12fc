"""The ways in which configs say which layers have a sliding window, or no RoPE."""

import operator
from collections.abc import Callable

import msgspec

from ckptflow.bindings.keys import Config, Key, KeyRow, UnhandledError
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
    """A key that gives the period of `full_every`. llama.cpp passes over a list in its place."""

    def __init__(self, name: str, usual: int, others: LayerType = SLIDING) -> None:
        def types(period: int | list[bool], settings: Settings) -> tuple[LayerType, ...]:
            return full_every(usual if isinstance(period, list) else period, settings, others)

        def period(types: tuple[LayerType, ...], settings: Settings) -> int:
            first = types.index(FULL) + 1 if FULL in types else max(usual, len(types) + 1)
            return first if types == full_every(first, settings, others) else usual

        super().__init__(name, "layer_types", default=usual, kind=Count | list[bool], read=types, write=period)


def gguf_window(default: int | None = None) -> Key:
    """For a graph that always has a window. One as long as the context stands for none."""
    return Key(
        "attention.sliding_window",
        "attention.window",
        default=default,
        write=lambda window, settings: window or settings["context"],
    )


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
        read=_nope_layers,
        write=lambda layers, settings: [int(layer not in layers) for layer in range(settings["layers"])],
    ),
)
