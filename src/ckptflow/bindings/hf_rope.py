"""RoPE in `config.json`. Both spellings are read, with transformers 5's precedence.

The older one is written wherever it can say the same: transformers 4 and mlx-lm ignore `rope_parameters`.
"""

from math import nextafter
from typing import Any, get_args

import msgspec

from ckptflow.bindings.keys import Config, KeyRow, UnhandledError
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Real
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING
from ckptflow.spec.rope import Scaling

_SCALINGS = {kind.__struct_config__.tag: kind for kind in get_args(Scaling)}
_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"


def _stated(config: Config, name: str) -> Config:
    """Without nulls, which stand for defaults."""
    given: Config = as_type(config.get(name) or {}, dict[str, Any], name)
    return {key: value for key, value in given.items() if value is not None}


def _read_rope(given: Config, settings: Settings, part: str, *, is_partial: bool) -> None:
    settings[f"{part}.theta"] = as_type(given.get("rope_theta", 10000.0), Real, "rope_theta")
    share: float = as_type(given.get(_SHARE, 1.0), Real, _SHARE)
    kind = str(given.get("rope_type", given.get("type", "default")))
    if is_partial:
        settings[f"{part}.dim"] = int(settings["attention.head_dim"] * share)
    elif share != 1 and kind != "default":  # a class that turns whole heads ignores it only when RoPE is not scaled
        raise UnhandledError(f"{_SHARE} is {share}, which is not handled with scaled RoPE")
    if kind == "default":
        settings[f"{part}.scaling"] = None
    elif kind in _SCALINGS and "factor" in given:
        fields = {_ORIGINAL: settings["context"]} | given | {"rope_type": kind}
        settings[f"{part}.scaling"] = as_type(fields, _SCALINGS[kind], "rope_scaling")
    else:
        raise UnhandledError(f"rope_scaling {given!s:.200} is not handled")


class Rope(KeyRow):
    """One RoPE for every layer. `share` is the key for the part of a head that is turned, if the class has one."""

    name = "rope"

    def __init__(self, theta: str = "rope_theta", share: str | None = None) -> None:
        self._theta, self._share = theta, share
        self.names = (theta, "rope_scaling", "rope_parameters", _ORIGINAL, *([share] if share else []))
        self.carries = {"rope.theta": theta, "rope.scaling": "rope_scaling"} | ({"rope.dim": share} if share else {})

    def read(self, config: Config, settings: Settings) -> None:
        given = _stated(config, "rope_scaling") or _stated(config, "rope_parameters")
        if any(isinstance(value, dict) for value in given.values()):
            raise UnhandledError("rope_parameters differ by layer type, which is not handled for this architecture")
        weaker = {"rope_theta": config.get(self._theta), _SHARE: config.get(self._share or _SHARE)}
        given = {key: value for key, value in weaker.items() if value is not None} | given
        given |= {_ORIGINAL: config[_ORIGINAL]} if config.get(_ORIGINAL) else {}
        _read_rope(given, settings, "rope", is_partial=bool(self._share))

    def write(self, settings: Settings) -> Config:
        config = {self._theta: settings["rope.theta"], "rope_scaling": msgspec.to_builtins(settings["rope.scaling"])}
        if self._share:
            dim, head_dim = settings["rope.dim"], settings["attention.head_dim"]
            share = dim / head_dim
            config[self._share] = share if int(head_dim * share) == dim else nextafter(share, 1)
        return config


class RopeByLayerType(KeyRow):
    """One RoPE for the full layers and one for the sliding ones."""

    name = "rope"
    names = ("rope_theta", "rope_local_base_freq", "rope_scaling", "rope_parameters")
    carries = {
        "rope.theta": "rope_theta",
        "rope.scaling": "rope_scaling",
        "local_rope.theta": "rope_local_base_freq",
        "local_rope.scaling": "rope_parameters",
    }

    def read(self, config: Config, settings: Settings) -> None:
        nested = _stated(config, "rope_parameters")
        full = {"rope_theta": config["rope_theta"]} | _stated(nested, FULL) | _stated(config, "rope_scaling")
        if "rope_type" not in full and "type" in full:
            raise UnhandledError("rope_scaling says `type`, which transformers 4 obeys and 5 ignores; say `rope_type`")
        sliding = {"rope_theta": config["rope_local_base_freq"]} | _stated(nested, SLIDING)
        _read_rope(full, settings, "rope", is_partial=False)
        _read_rope(sliding, settings, "local_rope", is_partial=False)

    def write(self, settings: Settings) -> Config:
        config = {name: msgspec.to_builtins(settings[path]) for path, name in self.carries.items()}
        if local := config.pop("rope_parameters"):
            config["rope_parameters"] = {FULL: {"rope_type": "default"}, SLIDING: local}
        return config
