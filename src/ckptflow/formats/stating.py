"""Reads a model through a binding, and words why a binding cannot state one."""

from collections.abc import Iterable, Iterator, Mapping
from textwrap import shorten
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptflow.architectures import ARCHITECTURES
from ckptflow.bindings import Binding, Require, UnhandledError
from ckptflow.bindings.fitting import Fit, fit
from ckptflow.errors import InputError, some
from ckptflow.spec import Settings, Spec
from ckptflow.spec.model import FULL

# For settings that an architecture's class fixes, so that its config has no key for them.
_USUAL_NAMES = {
    "attention.qkv_bias": "attention_bias",
    "attention.out_bias": "attention_bias",
    "attention.qk_norm": "q_norm",
    "mlp.bias": "mlp_bias",
    "latent.eps": "the eps of the latent norms, which ignore rms_norm_eps,",
    "attention.window": "sliding_window",
    "nope_layers": "layer_types",
}
# What differs only because something else does.
_FOLLOWS = {
    "attention.scale": "attention.head_dim",
    "rope.dim": "attention.head_dim",
    "layer_types": "attention.window",
    "experts.used": "experts.count",
    "norms.after_mlp": "norms.after_attention",
    "experts.shared_width": "experts.count",
    "experts.shared_is_routed": "experts.count",
    "routing.groups_used": "routing.groups",
}
_LAYERS_WITHOUT = {"nope_layers": "RoPE", "experts.dense_layers": "experts"}
_LONGEST_VALUE = 200


def read_spec(where: object, binding: Binding, config: dict[str, Any], start: Mapping[str, Any]) -> Spec:
    """Raises `UnhandledError` for a sound config that no spec can state."""
    try:
        spec = binding.read(config, start)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    if problem := next(spec.contradictions(), None):
        raise InputError(f"{where}: {problem}; correct the config")
    return spec


def read_whole_spec(where: object, binding: Binding, config: dict[str, Any], start: Mapping[str, Any]) -> Spec:
    """For a format whose models can only be converted if they are understood."""
    try:
        return read_spec(where, binding, config, start)
    except UnhandledError as error:
        raise InputError(f"{where}: {error}") from error


def _layers(numbers: tuple[int, ...]) -> str:
    return f"layer{'s' * (len(numbers) > 1)} {some(numbers)}" if numbers else "no layer"


def _reason(fitted: Fit, path: str) -> str:
    """Starts with the field as transformers names it, and gives the values as its config would."""
    wanted, hf = fitted.wanted, ARCHITECTURES[fitted.wanted.architecture].hf
    key = hf.key_for(path) or _USUAL_NAMES.get(path, path)
    stated: list[Any] = [hf.write(spec).get(key) for spec in (wanted, fitted.held)]
    found, only = stated
    if found == only or None in (found, only):
        found, only = (msgspec.to_builtins(Settings.of(spec)[path]) for spec in (wanted, fitted.held))
    if path == "attention.window" and not fitted.held.is_windowed:
        return (
            f"{key} is {found}, shorter than the context, and the format would ignore it "
            f"(`overrides: {{context: {found}}}` shortens the context, which is exact)"
        )
    if path == "layer_types":
        if FULL not in found and set(found) < set(only):
            return f"{key} has no {FULL} in its {len(found)} layers, and the program does not run without one"
        layer = next(layer for layer, kind in enumerate(found) if kind != only[layer])
        return f"{key} has {found[layer]} at layer {layer}, where the format can only have {only[layer]}"
    if path in _LAYERS_WITHOUT:
        found, only = (_layers(Settings.of(spec)[path]) for spec in (wanted, fitted.held))
        return f"{key} leaves {found} without {_LAYERS_WITHOUT[path]}, where the format leaves {only} so"
    found = shorten(str(found), _LONGEST_VALUE)
    if only is None or only is False:
        return f"{key} is {found}, which the format lacks"
    return f"{key} is {found}, but the format fixes it at {shorten(str(only), _LONGEST_VALUE)}"


def obstacles_to(spec: Spec, binding: Binding, start: Mapping[str, Any]) -> list[str]:
    fitted, settings = fit(spec, binding, start), Settings.of(spec)
    required = {row.name: reason for row in binding.keys.values() for reason in row.obstacles(settings)}
    causes = [path for path in fitted.lost if _FOLLOWS.get(path) not in fitted.lost]
    derived = (_reason(fitted, path) for path in causes if Require.name_for(path) not in required)
    return list(dict.fromkeys([*derived, *required.values()]))


def other_family(spec: Spec, family: str) -> list[str]:
    own = ARCHITECTURES[spec.architecture].family
    return [] if own == family else [f"the model is of the {own} family, and the format holds {family}"]


def _misfits(spec: Spec) -> tuple[int, int]:
    architecture = ARCHITECTURES[spec.architecture]
    made_up_for = fit(spec, architecture.hf, architecture.start).made_up_for
    return len(obstacles_to(spec, architecture.hf, architecture.start)), len(made_up_for)


def with_plainest_architecture(specs: Iterable[Spec]) -> Spec:
    """For files that do not name the class: the first reading that transformers can hold, or else the nearest."""
    return min(specs, key=_misfits)


def as_each(spec: Spec, architectures: Iterable[str]) -> Iterator[Spec]:
    return (replace(spec, architecture=name) for name in architectures)
