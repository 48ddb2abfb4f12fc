"""Keeps what transformers records of the author's machine out of results, which may be published."""

from typing import Any

_SECRET_KEYS = ("token", "use_auth_token", "hf_token", "hub_token")
_PATH_ENDINGS = ("name_or_path", "_file", "_dir", "_path")


def _is_private(key: object, value: object) -> bool:
    if not isinstance(key, str) or not isinstance(value, str):
        return False
    return key in _SECRET_KEYS or (key.endswith(_PATH_ENDINGS) and (value.startswith(("/", "~")) or ":\\" in value))


def without_private(config: dict[str, Any]) -> dict[str, Any]:
    """Without access tokens and absolute paths, at any depth."""
    kept = ((key, value) for key, value in config.items() if not _is_private(key, value))
    return {key: without_private(value) if isinstance(value, dict) else value for key, value in kept}
