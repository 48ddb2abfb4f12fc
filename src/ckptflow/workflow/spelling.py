"""Recovers what YAML loses on the way to Snakemake: repeated keys, and the spelling of `1.10` or `0123456`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ckptflow.errors import InputError

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _below(at: tuple[object, ...], key: str) -> tuple[object, ...]:
    """A place is counted from `models`, which another workflow may keep under a key of its own."""
    return at if key == "<<" else (key,) if key == "models" and "models" not in at else (*at, key)


def _spellings(
    path: Path, node: yaml.Node | None, at: tuple[object, ...], found: dict[tuple[object, ...], str]
) -> None:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float")):
        found[*at, yaml.safe_load(node.value)] = node.value
    elif isinstance(node, yaml.SequenceNode):
        for n, item in enumerate(node.value):
            _spellings(path, item, (*at, n), found)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                kind = "model name" if at == ("models",) else "key"
                raise InputError(f"{path}, line {key.start_mark.line + 1}: duplicate {kind} {key.value!r}; rename one")
            seen.add(str(key.value))
            merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for inner in merged if key.value == "<<" else [value]:
                _spellings(path, inner, _below(at, str(key.value)), found)


def as_spelt(config: Mapping[str, Any], files: Iterable[Path]) -> dict[str, Any]:
    """`config` with every key and number as text, spelt as in `files`."""
    spellings: dict[tuple[object, ...], str] = {}
    for path in files:
        try:
            root = yaml.compose(path.read_bytes().expandtabs(), _Loader)  # JSON may be indented with tabs
        except yaml.YAMLError as error:
            raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
        _spellings(path, root, (), spellings)

    def restore(value: Any, at: tuple[object, ...]) -> Any:
        if isinstance(value, Mapping):
            return {str(key): restore(item, _below(at, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [restore(item, (*at, n)) for n, item in enumerate(value)]
        return value if value is None or isinstance(value, bool) else spellings.get((*at, value), str(value))

    return dict(restore(config, ()))
