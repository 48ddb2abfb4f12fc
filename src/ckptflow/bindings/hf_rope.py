"""RoPE in `config.json`. Both spellings are read, with transformers 5's precedence.

The older one is written wherever it can say the same: transformers 4 and mlx-lm ignore `rope_parameters`.
"""

from math import nextafter
from typing import Any

import msgspec

from ckptflow.bindings.keys import Config, KeyRow, UnhandledError
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Real
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING
from ckptflow.spec.rope import Dynamic, Linear, Llama3, Yarn

_SCALINGS = {kind.__struct_config__.tag: kind for kind in (Linear, Dynamic, Llama3, Yarn)}
ORIGINAL, SHARE = "original_max_position_embeddings", "partial_rotary_factor"


def stated(config: Config, name: str) -> Config:
    """Without nulls, which stand for defaults."""
    given: Config = as_type(config.get(name) or {}, dict[str, Any], name)
    return {key: value for key, value in given.items() if value is not None}


def kind_of(given: Config) -> str:
    return str(given.get("rope_type", given.get("type", "default")))


def share_of(part: int, whole: int) -> float:
    """The fraction from which transformers, rounding down, gets `part` back."""
    share = part / whole
    return share if int(whole * share) == part else nextafter(share, 1)


def read_rope(given: Config, settings: Settings, part: str, *, is_partial: bool) -> None:
    settings[f"{part}.theta"] = as_type(given.get("rope_theta", 10000.0), Real, "rope_theta")
    share: float = as_type(given.get(SHARE, 1.0), Real, SHARE)
    kind = kind_of(given)
    if is_partial:
        settings[f"{part}.dim"] = int(settings["attention.head_dim"] * share)
    elif share != 1 and kind != "default":  # a class that turns whole heads ignores it only when RoPE is not scaled
        raise UnhandledError(f"{SHARE} is {share}, which is not handled with scaled RoPE")
    if kind == "default":
        settings[f"{part}.scaling"] = None
    elif kind in _SCALINGS and "factor" in given:
        fields = {ORIGINAL: settings["context"]} | given | {"rope_type": kind}
        settings[f"{part}.scaling"] = as_type(fields, _SCALINGS[kind], "rope_scaling")
    else:
        raise UnhandledError(f"rope_scaling {given!s:.200} is not handled")


class Rope(KeyRow):
    """One RoPE for every layer.

    `share` is the key for the part of a head that is turned, if the class has one. `default` is the class's
    `rope_parameters`, if it scales RoPE unless told otherwise.
    """

    name = "rope"

    def __init__(self, theta: str = "rope_theta", share: str | None = None, default: Config | None = None) -> None:
        self._theta, self._share, self._default = theta, share, default
        self.names = (theta, "rope_scaling", "rope_parameters", ORIGINAL, *([share] if share else []))
        self.carries = {"rope.theta": theta, "rope.scaling": "rope_scaling"} | ({"rope.dim": share} if share else {})

    def parameters(self, config: Config) -> Config:
        """`rope_parameters`, as transformers completes it."""
        given = stated(config, "rope_scaling") or stated(config, "rope_parameters")
        if not given and config.get("rope_parameters") is None:
            given = self._default or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise UnhandledError("rope_parameters differ by layer type, which is not handled for this architecture")
        weaker = {"rope_theta": config.get(self._theta), SHARE: config.get(self._share or SHARE)}
        given = {key: value for key, value in weaker.items() if value is not None} | given
        return given | ({ORIGINAL: config[ORIGINAL]} if config.get(ORIGINAL) else {})

    def read(self, config: Config, settings: Settings) -> None:
        read_rope(self.parameters(config), settings, "rope", is_partial=bool(self._share))

    def write(self, settings: Settings) -> Config:
        scaling = msgspec.to_builtins(settings["rope.scaling"]) or (self._default and {"rope_type": "default"})
        config = {self._theta: settings["rope.theta"], "rope_scaling": scaling}
        if self._share:
            config[self._share] = share_of(settings["rope.dim"], settings["attention.head_dim"])
        return config


class RopeByLayerType(KeyRow):
    """One RoPE for the full layers and one for the sliding ones.

    `local_theta` is the older key for the sliding layers' base, or the base itself if the class has no such key.
    """

    name = "rope"

    def __init__(self, local_theta: str | float) -> None:
        self._local_theta = local_theta
        self.carries = {
            "rope.theta": "rope_theta",
            "rope.scaling": "rope_scaling",
            "local_rope.theta": local_theta if isinstance(local_theta, str) else "the sliding layers' rope_theta",
            "local_rope.scaling": "rope_parameters",
        }
        self.names = (
            "rope_theta",
            "rope_scaling",
            "rope_parameters",
            *([local_theta] if isinstance(local_theta, str) else []),
        )

    def read(self, config: Config, settings: Settings) -> None:
        nested = stated(config, "rope_parameters")
        if nested and not nested.keys() & {FULL, SLIDING}:
            raise UnhandledError(
                "rope_parameters does not say for which type of layer it is, so transformers ignores it"
            )
        full = {"rope_theta": config["rope_theta"]} | stated(nested, FULL) | stated(config, "rope_scaling")
        if "rope_type" not in full and "type" in full:
            raise UnhandledError("rope_scaling says `type`, which transformers 4 obeys and 5 ignores; say `rope_type`")
        theta = config[self._local_theta] if isinstance(self._local_theta, str) else self._local_theta
        read_rope(full, settings, "rope", is_partial=False)
        read_rope({"rope_theta": theta} | stated(nested, SLIDING), settings, "local_rope", is_partial=False)

    def write(self, settings: Settings) -> Config:
        config = {"rope_theta": settings["rope.theta"], "rope_scaling": msgspec.to_builtins(settings["rope.scaling"])}
        theta, local = settings["local_rope.theta"], msgspec.to_builtins(settings["local_rope.scaling"])
        if isinstance(self._local_theta, str):
            config[self._local_theta] = theta
        elif theta != self._local_theta or local:
            local = (local or {"rope_type": "default"}) | {"rope_theta": theta}
        return config | ({"rope_parameters": {FULL: {"rope_type": "default"}, SLIDING: local}} if local else {})
