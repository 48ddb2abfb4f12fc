"""The config of an architecture outside the families, which no forward pass can vouch for."""

from typing import Any

from ckptflow.errors import some
from ckptflow.records.privacy import without_private

_BOOKKEEPING = ("dtype", "torch_dtype", "transformers_version", "transformers_weights", "name_or_path")


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _settings(value)
        for key, value in without_private(config).items()
        if str(key).lstrip("_") not in _BOOKKEEPING
    }


def _spelt_out(config: dict[str, Any]) -> Any:
    """With transformers' defaults and spellings, which `save_pretrained` writes."""
    from transformers import AutoConfig

    try:
        return _settings(AutoConfig.for_model(**config).to_dict())
    except Exception:  # unknown to it, or rejected in one of many ways: the text then has to match
        return config


def config_differences(source: dict[str, Any], converted: dict[str, Any]) -> list[str]:
    ours, theirs = _settings(source), _settings(converted)
    if ours != theirs:
        ours, theirs = _spelt_out(ours), _spelt_out(theirs)
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return [f"config.json differs from the source's in {some(keys)}"] if keys else []
