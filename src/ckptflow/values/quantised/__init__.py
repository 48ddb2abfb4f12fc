"""Quantised Hugging Face checkpoints, as the float tensors that they stand for."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptflow.values.contents import Contents
from ckptflow.values.quantised import bitsandbytes, compressed_tensors, floats, gptq, mlx
from ckptflow.values.quantised.entries import Entries

_KEYS = ("quantization", "quantization_config", "compression_config")  # MLX writes the first two
_SCHEMES: dict[str, tuple[str, Callable[[Entries], None]]] = {
    "fp8": ("FP8", floats.read_fp8),
    "fbgemm_fp8": ("FP8", floats.read_fp8),
    "modelopt": ("FP8", floats.read_modelopt),
    "mxfp4": ("MXFP4", floats.read_mxfp4),
    "gptq": ("GPTQ", gptq.read_gptq),
    "awq": ("AWQ", gptq.read_awq),
    "auto-round": ("AutoRound", gptq.read_auto_round),
    "compressed-tensors": ("compressed-tensors", compressed_tensors.read),
    "bitsandbytes": ("bitsandbytes nf4", bitsandbytes.read),
    "mlx": ("MLX", mlx.read),
}
# For rounding activations and the cache while the model runs, which a float model does not do.
_ACTIVATION_SCALES = re.compile(
    r"(\.input|\.output|[._]activation|attn\.[qkv]|\.kv|_proj\.[kv])_(global_)?(scale(_ub)?|zero_point)$"
)


def _without_quantisation(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    text = plain.get("text_config")
    return plain | {"text_config": _without_quantisation(text)} if isinstance(text, dict) else plain


def _settings(config: dict[str, Any]) -> dict[str, Any] | None:
    text = config.get("text_config")
    found = next((config[key] for key in _KEYS if config.get(key)), None)
    if not found:
        return _settings(text) if isinstance(text, dict) else None
    return found if isinstance(found, dict) else {"quant_method": found}


def _method(settings: dict[str, Any]) -> str:
    """MLX names none, and neither did early bitsandbytes."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if {"load_in_4bit", "load_in_8bit"} & settings.keys():
        return "bitsandbytes"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else "a scheme that the config does not name"


def dequantised(config_path: Path, contents: Contents, *, keeps_layout: bool = False) -> Contents:
    """`keeps_layout` is for a format whose own table knows how MLX arranges the tensors."""
    if not (settings := _settings(contents.config)):
        return contents
    entries, method = Entries(config_path, contents, settings), _method(settings)
    if method not in _SCHEMES:
        raise entries.unsupported(method)
    scheme, read = _SCHEMES[method]
    read(entries)
    tensors = {name: t for name, t in entries.left.items() if not _ACTIVATION_SCALES.search(name)} | entries.weights
    config = _without_quantisation(contents.config)
    if not entries.weights:
        return Contents(config, tensors, (f"the config says {scheme}, but no weight is quantised, so that is dropped",))
    note = (
        f"the source is quantised with {scheme}. `native` keeps those weights where the format can; otherwise they "
        f"are dequantised in float32 and rounded once, and `native` means {entries.dtype}"
    )
    if method == "mlx" and not keeps_layout:  # transformers cannot load MLX's packing, so it is never kept
        return Contents(config, mlx.as_transformers(entries, tensors), (note,))
    return Contents(config, tensors, (note,), contents)
