"""A spec as a flat table of paths, such as `attention.heads`. Config keys are read into it and written from it."""

from collections.abc import Callable
from math import isclose
from typing import Any, Self

import msgspec
from msgspec.structs import FieldInfo, asdict, astuple, fields, replace

from ckptflow.spec.model import CHUNKED, CONV, FULL, LINEAR, SLIDING, Spec
from ckptflow.spec.rope import Yarn

_PARTS: dict[str, Any] = {
    field.name: field.type
    for field in fields(Spec)
    if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct)
}
FIELDS: dict[str, FieldInfo] = {field.name: field for field in fields(Spec) if field.name not in _PARTS} | {
    f"{part}.{field.name}": field for part, kind in _PARTS.items() for field in fields(kind)
}

# What a setting is when nothing states it.
_DERIVED: dict[str, Callable[["Settings"], Any]] = {
    "attention.kv_heads": lambda settings: settings["attention.heads"],
    "attention.head_dim": lambda settings: settings["width"] // settings["attention.heads"],
    "attention.scale": lambda settings: max(1, settings["attention.head_dim"]) ** -0.5,
    "rope.dim": lambda settings: settings["attention.head_dim"],
    "mlp.width": lambda settings: 4 * settings["width"],
    "experts.width": lambda settings: settings["mlp.width"],
    "layer_inputs.vocab": lambda settings: settings["vocab"],
    "layer_types": lambda settings: (SLIDING if settings["attention.window"] else FULL,) * settings["layers"],
}
_RELATIVE = 1e-7  # GGUF keeps reals in float32


class Settings(dict[str, Any]):
    """A path that has not been set gives its default. A value may be a function of the other settings."""

    def __getitem__(self, path: str) -> Any:
        value = super().__getitem__(path)
        return value(self) if callable(value) else value

    def __missing__(self, path: str) -> Any:
        if path.startswith("local_rope."):
            return self[path.removeprefix("local_")]
        if path not in _DERIVED and FIELDS[path].required:
            raise KeyError(path)
        return _DERIVED.get(path, FIELDS[path].default)

    def default(self, path: str) -> Any:
        """What it would be if nothing stated it."""
        value = self.__missing__(path)
        return value(self) if callable(value) else value

    @classmethod
    def of(cls, spec: Spec) -> Self:
        flat = {name: value for name, value in asdict(spec).items() if name not in _PARTS}
        for part in _PARTS:
            flat |= {f"{part}.{name}": value for name, value in asdict(getattr(spec, part)).items()}
        return cls(flat)

    def spec(self) -> Spec:
        parts = {
            part: kind(**{name: self[f"{part}.{name}"] for name in kind.__struct_fields__})
            for part, kind in _PARTS.items()
        }
        return Spec(**{path: self[path] for path in FIELDS if "." not in path}, **parts)


def changed(spec: Spec, changes: dict[str, Any]) -> Spec:
    return Settings(Settings.of(spec) | changes).spec()


def _effective(spec: Spec) -> dict[str, Any]:
    """Without the settings that have no bearing on this model's function, and with one spelling for the others."""
    settings, layers = Settings.of(spec), range(spec.layers)
    if not spec.is_windowed:
        settings["attention.window"] = None
        if spec.local_rope == spec.rope:
            settings["layer_types"] = tuple(FULL if kind in (SLIDING, CHUNKED) else kind for kind in spec.layer_types)
    if spec.attention.temperature and spec.attention.temperature.length > spec.context:
        settings["attention.temperature"] = None
    for path in ("rope.scaling", "local_rope.scaling"):
        if isinstance(yarn := settings[path], Yarn):
            settings[path] = replace(yarn, attention_factor=yarn.amplitude, mscale=None, mscale_all_dim=None)
    is_used = {
        ("architecture",): False,
        ("mlp.width",): any(map(spec.has_mlp, layers)),
        ("experts.width", "experts.used", "experts.dense_layers", "routing."): spec.experts.count,
        ("local_rope.", "attention.local_"): SLIDING in settings["layer_types"],
        ("latent.eps",): spec.latent.kv_rank,
        ("linear.",): LINEAR in spec.layer_types,
        ("conv.",): CONV in spec.layer_types,
        ("layer_inputs.vocab",): spec.layer_inputs.width,
        ("mlp.doubles_with_shared_kv",): spec.attention.shared_kv_layers,
    }
    idle = tuple(path for paths, used in is_used.items() if not used for path in paths)
    return {path: value for path, value in settings.items() if not path.startswith(idle)}


def _same(one: Any, other: Any) -> bool:
    if one == other or type(one) is not type(other):
        return bool(one == other)
    if isinstance(one, msgspec.Struct):
        return all(map(_same, astuple(one), astuple(other)))
    return isinstance(one, float) and isclose(one, other, rel_tol=_RELATIVE)


def differences(first: Spec, second: Spec) -> list[str]:
    """The paths at which two models would compute differently."""
    others = _effective(second)
    return [path for path, value in _effective(first).items() if path in others and not _same(value, others[path])]
