"""The ways in which configs say which layers have a sliding window."""

import msgspec

from ckptflow.bindings.keys import Config, Key, KeyRow, UnhandledError
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING, LayerType


def full_every(period: int, settings: Settings) -> tuple[LayerType, ...]:
    """Sliding layers, with a full one at the end of each period. Without a window, all are full."""
    has_window = bool(settings["attention.window"])
    return tuple(SLIDING if has_window and (layer + 1) % period else FULL for layer in range(settings["layers"]))


class Period(Key):
    """A key that gives the period of `full_every`."""

    def __init__(self, name: str, usual: int) -> None:
        def period(types: tuple[LayerType, ...], settings: Settings) -> int:
            periods = (usual, *range(1, len(types) + 2))
            return next((period for period in periods if full_every(period, settings) == types), usual)

        super().__init__(name, "layer_types", default=usual, kind=Count, read=full_every, write=period)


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
    """A switch, and the first layer that has the window."""

    name, names = "sliding_window", _QwenKeys.__struct_fields__
    carries = {"attention.window": "sliding_window"}

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _QwenKeys, self.name)
        if keys.use_sliding_window and keys.sliding_window:
            settings["attention.window"] = keys.sliding_window
            layers = range(settings["layers"])
            settings["layer_types"] = tuple(FULL if layer < keys.max_window_layers else SLIDING for layer in layers)

    def write(self, settings: Settings) -> Config:
        types = settings["layer_types"]
        window = settings["attention.window"] if SLIDING in types else None
        first = types.index(SLIDING) if window else len(types)
        return msgspec.structs.asdict(_QwenKeys(bool(window), window, first))
