"""What a config.json says beyond the function: which class loads the model, with whose code, in what dtype."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any

from ckptflow.containers.dtypes import FLOATS
from ckptflow.errors import some
from ckptflow.records.privacy import without_private
from ckptflow.verification.errors import is_machines_fault
from ckptflow.verification.weight import Weights

_BOOKKEEPING = ("dtype", "torch_dtype", "transformers_version", "transformers_weights", "name_or_path", "use_cache")
QUANTISATION_KEYS = ("quantization_config", "quantization")
STORAGE_KEYS = ("dtype", "torch_dtype", *QUANTISATION_KEYS)  # no part of the function


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _settings(value)
        for key, value in without_private(config).items()
        if str(key).lstrip("_") not in _BOOKKEEPING + QUANTISATION_KEYS
    }


def _spelt_out(config: dict[str, Any]) -> Any:
    """With transformers' defaults and spellings, which `save_pretrained` writes."""
    from transformers import AutoConfig

    try:
        return _settings(AutoConfig.for_model(**config).to_dict())
    except Exception as error:  # unknown to it, or rejected in one of many ways: the text then has to match
        if is_machines_fault(error):
            raise
        return config


def is_quantised(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in QUANTISATION_KEYS)


def key_differences(source: dict[str, Any], result: dict[str, Any]) -> Iterator[str]:
    """For an architecture that no declaration describes, whose config should only have been copied."""
    expected, found = _settings(source), _settings(result)
    if expected != found:
        expected, found = _spelt_out(expected), _spelt_out(found)
    if keys := [key for key in expected | found if expected.get(key) != found.get(key)]:
        yield f"config.json differs from the source's in {some(keys)}"


def class_names(model_type: object) -> list[str]:
    """The classes that give logits for text. One that takes images too comes first: it fits every tensor."""
    from transformers.models.auto import modeling_auto as auto

    tables = (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return [table[model_type] for table in tables if isinstance(model_type, str) and model_type in table]


def class_differences(source: dict[str, Any], result: dict[str, Any], *, has_own_code: bool) -> Iterator[str]:
    """Servers pick the class by `architectures`. `source` is empty if it had no config.json.

    `has_own_code` says that the source's `auto_map` names code that is known to differ from transformers'.
    """
    import transformers

    named, found = source.get("architectures") or [], result.get("architectures")
    is_same_type = source.get("model_type") == result.get("model_type")
    if is_same_type and named and all(hasattr(transformers, str(name)) for name in named):
        allowed = [named]
    else:
        allowed = [[name] for name in class_names(result.get("model_type"))] + [named] * is_same_type
    if found and found not in allowed:
        yield f"architectures is {found}, but should be {allowed[0]}"
    code = result.get("auto_map")
    if "AutoModel" in str(code) and (has_own_code or code != source.get("auto_map")):
        yield "auto_map names code of the checkpoint's own, which cannot be checked"


def _stated_dtype(config: dict[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def _commonest_dtype(weights: Weights) -> str | None:
    counts = Counter[str]()
    for weight in weights.values():
        counts[weight.dtype] += prod(weight.shape)
    return max(counts, key=counts.__getitem__, default=None)


def dtype_differences(
    source: dict[str, Any], source_weights: Weights, result: dict[str, Any], weights: Weights, asked: str | None
) -> Iterator[str]:
    """transformers casts a model to its config's dtype on loading. `asked` is None for another tool's result."""
    stated, stored, before = _stated_dtype(result), _commonest_dtype(weights), _stated_dtype(source)
    if not stated or stored not in FLOATS:
        return
    as_source = [before] if before in FLOATS and stored == _commonest_dtype(source_weights) else []
    allowed = [*as_source, stored] if asked is None else (asked == "native" and as_source) or [stored]
    if stated not in allowed:
        yield f"the config's dtype is {stated}, so the model would load in that and not in {allowed[0]}"
