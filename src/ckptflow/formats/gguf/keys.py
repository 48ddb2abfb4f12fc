"""A binding's config to and from GGUF's metadata.

The config has the keys that follow the architecture's name. It also has each tensor that is derived from settings, such
as RoPE's divisors, as a tuple under the tensor's name.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptflow.bindings import Binding, implied
from ckptflow.bindings.keys import Config, recorded
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.plan.view import View

# llama.cpp's converter writes these for any architecture, and only the graphs whose bindings have them read them.
_INERT = (
    "pooling_type",
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    *(f"rope.scaling.yarn_{name}" for name in ("attn_factor", "beta_fast", "beta_slow", "ext_factor")),
)
_ZERO_IS_A_VALUE = ("attention.sliding_window_pattern",)  # elsewhere llama.cpp takes 0 for "none"
_MAX_DERIVED_VALUES = 1 << 16


def _shortest_decimal(value: Any) -> Any:
    """1e-05 for the float32 nearest to it, so that a round trip gives the config back."""
    if not isinstance(value, float) or not 0 < value < 1e30:
        return value
    short = float(f"{value:.6g}")
    return short if struct.pack("f", short) == struct.pack("f", value) else value


def _values_of(name: str, tensor: Stored) -> tuple[float, ...]:
    if tensor.dtype != "float32" or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_DERIVED_VALUES:
        raise InputError(f"{tensor.path}: {name} is not a short float32 vector; convert the original model")
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset)
        return struct.unpack(f"<{tensor.shape[0]}f", file.read(4 * tensor.shape[0]))


def read_config(path: Path, binding: Binding, metadata: Mapping[str, Any], stored: Mapping[str, Stored]) -> Config:
    prefix, known = f"{binding.name}.", binding.key_names
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key, value in keys.items():
        if value and key not in known and key not in _INERT:
            raise InputError(f"{path}: {prefix}{key} changes the model's function and is not handled")
    if "token_embd.weight" not in stored:
        raise InputError(f"{path}: the tensor token_embd.weight is missing; download the file again")
    zeros = [key for key, value in keys.items() if value == 0 and value is not False and key not in _ZERO_IS_A_VALUE]
    return (
        {key: _shortest_decimal(value) for key, value in keys.items()}
        | dict.fromkeys(zeros)
        | {implied(name): True for name in stored}
        | {name: _values_of(name, stored[name]) for name in known & stored.keys()}
        | {"vocab_size": stored["token_embd.weight"].shape[0]}  # llama.cpp goes by the tokens, one for each row
    )


def split_config(binding: Binding, config: Config) -> tuple[dict[str, Any], dict[str, View]]:
    """The metadata, and the derived tensors."""
    stated = {key: value for key, value in recorded(config).items() if value is not None}
    derived = {key: View((len(value),), constant=value) for key, value in stated.items() if key.endswith(".weight")}
    metadata = {
        f"{binding.name}.{key}": list(value) if isinstance(value, tuple) else value
        for key, value in stated.items()
        if key not in derived
    }
    return metadata | {"general.architecture": binding.name}, derived
