"""Reads a model through a binding, and words why a binding cannot state one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptflow.architectures import ARCHITECTURES
from ckptflow.bindings import Binding, UnhandledError
from ckptflow.bindings.fitting import Fit, fit
from ckptflow.errors import InputError
from ckptflow.spec import Settings, Spec

# For settings that an architecture's class fixes, so that its config has no key for them.
_USUAL_NAMES = {
    "attention.qkv_bias": "attention_bias",
    "attention.out_bias": "attention_bias",
    "attention.qk_norm": "q_norm",
    "mlp.bias": "mlp_bias",
    "latent.eps": "the eps of the latent norms, which ignore rms_norm_eps,",
    "attention.window": "sliding_window",
}
# What differs only because something else does.
_FOLLOWS = {
    "attention.scale": "attention.head_dim",
    "rope.dim": "attention.head_dim",
    "layer_types": "attention.window",
    "experts.used": "experts.count",
    "norms.after_mlp": "norms.after_attention",
}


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


def _reason(fitted: Fit, path: str) -> str:
    """Starts with the field as transformers names it, and gives the values as its config would."""
    wanted, hf = fitted.wanted, ARCHITECTURES[fitted.wanted.architecture].hf
    key = hf.key_for(path) or _USUAL_NAMES.get(path, path)
    found, only = (hf.write(spec).get(key, ...) for spec in (wanted, fitted.held))
    if found == only or None in (found, only):
        found, only = (msgspec.to_builtins(Settings.of(spec)[path]) for spec in (wanted, fitted.held))
    if path == "attention.window" and not fitted.held.is_windowed:
        return (
            f"{key} is {found}, shorter than the context, and the format would ignore it "
            f"(`overrides: {{context: {found}}}` shortens the context, which is exact)"
        )
    if path == "layer_types":
        layer = next(layer for layer, kind in enumerate(found) if kind != only[layer])
        return f"{key} has {found[layer]} at layer {layer}, where the format can only have {only[layer]}"
    if only is None or only is False:
        return f"{key} is {found}, which the format lacks"
    return f"{key} is {found}, but the format fixes it at {only}"


def obstacles_to(spec: Spec, binding: Binding, start: Mapping[str, Any]) -> list[str]:
    fitted, settings = fit(spec, binding, start), Settings.of(spec)
    causes = [path for path in fitted.lost if _FOLLOWS.get(path) not in fitted.lost]
    required = (reason for row in binding.keys.values() for reason in row.obstacles(settings))
    return list(dict.fromkeys([*(_reason(fitted, path) for path in causes), *required]))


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
