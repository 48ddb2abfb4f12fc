"""A spec as manifests and `inspect` show it."""

from typing import Any

import msgspec

from ckptflow.spec.model import Spec
from ckptflow.spec.settings import FIELDS, Settings

_ALWAYS_SHOWN = {
    "vocab": "vocab",
    "width": "width",
    "layers": "layers",
    "heads": "attention.heads",
    "kv_heads": "attention.kv_heads",
    "head_dim": "attention.head_dim",
    "mlp": "mlp.width",
    "context": "context",
    "eps": "norms.eps",
    "activation": "mlp.activation",
    "tied": "tied",
    "qkv_bias": "attention.qkv_bias",
    "out_bias": "attention.out_bias",
    "mlp_bias": "mlp.bias",
    "window": "attention.window",
    "architecture": "architecture",
}
_SHOWN_OTHERWISE = ("layer_types", "attention.qk_norm", "rope.")


def summarise(spec: Spec) -> dict[str, Any]:
    """The settings that every model has, then those of the others that are not as usual."""
    settings = Settings.of(spec)
    summary = {name: settings[path] for name, path in _ALWAYS_SHOWN.items()}
    summary |= {"qk_norm": bool(spec.attention.qk_norm), "window_layers": spec.window_layers}
    if spec.positions == "rope":
        summary |= {"rope_theta": spec.rope.theta, "rope_scaling": spec.rope.scaling or {}, "rotary_dim": spec.rope.dim}
    for path in FIELDS:
        is_shown = path in _ALWAYS_SHOWN.values() or path.startswith(_SHOWN_OTHERWISE)
        if not is_shown and settings[path] != settings.default(path):
            summary[path.replace(".", "_")] = settings[path]
    return dict(msgspec.to_builtins(summary))
