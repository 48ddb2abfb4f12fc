"""A spec as a flat table of paths, such as `attention.heads`. Config keys are read into it and written from it."""

from collections.abc import Callable
from math import isclose
from typing import Any, Self

import msgspec
from msgspec.structs import FieldInfo, asdict, fields

from ckptflow.spec.model import FULL, SLIDING, Spec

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
    """Without the settings that have no bearing on this model's function."""
    settings, idle = Settings.of(spec), ["architecture", "mlp.width" if spec.experts.count else "experts.width"]
    if not spec.is_windowed:
        settings["attention.window"] = None
        if spec.local_rope == spec.rope:
            settings["layer_types"] = tuple(FULL if kind == SLIDING else kind for kind in spec.layer_types)
    if SLIDING not in settings["layer_types"]:
        idle.append("local_rope.")
    return {path: value for path, value in settings.items() if not path.startswith(tuple(idle))}


def differences(first: Spec, second: Spec) -> list[str]:
    """The paths at which two models would compute differently."""

    def same(one: Any, other: Any) -> bool:
        return one == other or (type(one) is type(other) is float and isclose(one, other, rel_tol=_RELATIVE))

    others = _effective(second)
    return [path for path, value in _effective(first).items() if path in others and not same(value, others[path])]
