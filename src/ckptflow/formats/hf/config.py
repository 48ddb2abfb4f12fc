"""What `config.json` has in common across architectures."""

import json
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

from ckptflow.architectures import ARCHITECTURES
from ckptflow.bindings.keys import Config, recorded
from ckptflow.containers.dtypes import FLOATS
from ckptflow.plan.output import Planned
from ckptflow.records.privacy import without_private
from ckptflow.spec import Spec
from ckptflow.tokenizer import TokenIds

_FLOATS = (*FLOATS, "float64")
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's, which wins, and 4's
_STALE = ("_name_or_path", "name_or_path", "transformers_weights")


def with_model_type(config: Config) -> Config:
    """Configs from before 2020 lack it."""
    if isinstance(config.get("model_type"), str):
        return config
    named = (name for name, found in ARCHITECTURES.items() if found.hf.name in str(config.get("architectures")))
    return config | {"model_type": next(named, "gpt2" if {"n_ctx", "n_embd"} <= set(config) else "")}


def class_name(config: Config) -> str:
    match config.get("architectures"):
        case [str(name), *_] | str(name):
            return name
    return ""


def token_ids(config: Config, vocab: int | None) -> TokenIds:
    """Ids outside the vocabulary, such as -1 or a leftover default, stand for none."""

    def valid(key: str) -> list[int]:
        found = config[key] if isinstance(config.get(key), list) else [config.get(key)]
        return [n for n in found if type(n) is int and n >= 0 and (vocab is None or n < vocab)]

    bos, pad = (next(iter(valid(key)), None) for key in ("bos_token_id", "pad_token_id"))
    return TokenIds(bos=bos, stops=tuple(valid("eos_token_id")), pad=pad)


def config_for(spec: Spec, source: Config, ids: TokenIds) -> Config:
    """The spec's keys, beside those of the source's config that the architecture's binding does not read."""
    architecture = ARCHITECTURES[spec.architecture]
    binding, written = architecture.hf, recorded(architecture.hf.write(spec))
    key = binding.key_for("mlp.activation")
    if key in source and binding.read(written | {key: source[key]}, architecture.start).mlp == spec.mlp:
        written[key] = source[key]  # the spellings of one function differ in the last bit
    if "model_type" not in source:
        stops = list(ids.stops) if len(ids.stops) > 1 else next(iter(ids.stops), None)
        source = source | {"bos_token_id": ids.bos, "eos_token_id": stops, "pad_token_id": ids.pad}
    replaced = binding.key_names | {"auto_map"}
    kept = {key: value for key, value in source.items() if key not in replaced}
    return kept | written | {"model_type": spec.architecture, "architectures": [binding.name]}


def loading_dtype(source: Config, tensors: Iterable[Planned], asked: str) -> str:
    """transformers casts to this on loading. For `native` it is the one that the source was loaded in."""
    if asked in _FLOATS:
        return asked
    if stated := next((source[key] for key in _DTYPE_KEYS if source.get(key) in _FLOATS), None):
        return str(stated)
    counts = Counter[str]()
    for tensor in tensors:
        counts[tensor.dtype] += prod(tensor.view.shape) * (tensor.dtype in _FLOATS)
    return next((dtype for dtype, _ in counts.most_common() if dtype in _FLOATS), "float32")


def _for_inference(config: Config, dtype: str) -> Config:
    """Trainer leaves `use_cache` off, which makes generation slow. A tower's own dtype would win over the model's."""
    fields: dict[str, Any] = {}
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            fields[key] = _for_inference(value, dtype)
        elif key in _DTYPE_KEYS and value in _FLOATS and "model_type" in config:
            fields[key] = dtype
        elif (key, value) != ("use_cache", False):
            fields[key] = value
    return fields


def dump_config(config: Config, dtype: str) -> bytes:
    kept = {key: value for key, value in _for_inference(without_private(config), dtype).items() if key not in _STALE}
    return json.dumps(kept | dict.fromkeys(_DTYPE_KEYS, dtype), indent=2, sort_keys=True).encode() + b"\n"
