"""Settings as people type them, in a config file, on the command line or in a call."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import Any

from ckptflow.containers.dtypes import FLOATS
from ckptflow.errors import InputError, unknown
from ckptflow.formats import FORMATS
from ckptflow.records.card import check_card
from ckptflow.records.documents import as_type
from ckptflow.records.privacy import without_private
from ckptflow.records.settings import DEFAULT_SHARD_BYTES, LEVELS, Level, Overrides, Target
from ckptflow.stages.spellings import parse_dtype, parse_format

_WITHOUT_IMATRIX = ("native", *FLOATS, "q8_0")  # rounded to the nearest value, with no search to guide
_CARD_LISTS = ("base_model", "datasets", "language", "metrics", "tags")


def parse_level(word: object) -> Level:
    for level in LEVELS:
        if level == str(word).strip().lower():
            return level
    raise unknown("verification level", word, LEVELS)


def parse_size(word: object) -> int:
    """Bytes from `500MB`, `2 GiB` or a plain number."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(word).strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"max_shard_size {word!r} is not a size; write it like 5GB or 500MiB")
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return int(float(match[1]) * unit)


def parse_overrides(values: Mapping[str, object]) -> Overrides:
    for key in values:
        if key not in Overrides.__struct_fields__:
            raise unknown("override", key, Overrides.__struct_fields__)
    return as_type(dict(values), Overrides, "overrides")


def _pairs(option: str, words: Iterable[str]) -> list[tuple[str, str]]:
    pairs = [word.partition("=") for word in words]
    if bad := ["".join(pair) for pair in pairs if not (pair[0].strip() and pair[1])]:
        raise InputError(f"{option} {bad[0]}: write it as KEY=VALUE")
    return [(key.strip(), value.strip()) for key, _, value in pairs]


def parse_assignments(words: Iterable[str]) -> dict[str, str]:
    """`--set KEY=VALUE`."""
    return dict(_pairs("--set", words))


def _items(value: object) -> list[str]:
    """A list, or text such as `a, b` or `[a, b]`."""
    words = value if isinstance(value, list | tuple) else str(value).strip("[] ").split(",")
    return [item for word in words if (item := str(word).strip("\"' "))]


def parse_card(card: Mapping[str, object]) -> dict[str, Any]:
    """Model-card metadata in one spelling, so that a config and a command line give the same bytes."""
    parsed: dict[str, Any] = {}
    for key, value in sorted(card.items()):
        if key in _CARD_LISTS and any(isinstance(v, bool) for v in (value if isinstance(value, list) else [value])):
            raise InputError(f'card: {key} holds a word that YAML reads as true or false; quote it, as in "no"')
        if key in _CARD_LISTS and value is not None:
            items = list(dict.fromkeys(_items(value)))
            parsed[key] = items[0] if key == "base_model" and len(items) == 1 else items
        elif value is not None:
            parsed[key] = value
    check_card(parsed)
    return parsed


def parse_card_assignments(words: Iterable[str]) -> dict[str, Any]:
    """`--card KEY=VALUE`. A repeated key adds to a list."""
    card: dict[str, Any] = {}
    for key, value in _pairs("--card", words):
        card[key] = [*card.get(key, []), *_items(value)] if key in _CARD_LISTS else value
    return parse_card(card)


def parse_path(word: str | PathLike[str]) -> Path:
    return Path(expanduser(word)).resolve()  # noqa: PTH111 - Path.expanduser raises on `~nobody`


def parse_dtypes(dtype: str | Iterable[str]) -> tuple[list[str], bool]:
    """The words, and whether they were given as a list. `q8_0,` is a list of one."""
    if isinstance(dtype, Iterable) and not isinstance(dtype, str):
        dtype = f"{','.join(map(str, dtype))},"
    if not (words := _items(dtype)):
        raise InputError("no dtype is named; name one or more, or leave the setting out for `native`")
    return words, "," in str(dtype)


def parse_file(word: str | PathLike[str] | None, role: str) -> Path | None:
    if word and not parse_path(word).is_file():
        raise InputError(f"{word}: no such file; {role} must be a file on this machine")
    return parse_path(word) if word else None


def parse_text(word: str | PathLike[str] | None, level: Level) -> Path | None:
    """Reads the file through, so that a bad one is refused before the conversion and not after it."""
    if not (path := parse_file(word, "the text")):
        return None
    if level != "full":
        raise InputError(f"{word}: a text is used only at the verification level `full`, not `{level}`; leave one out")
    try:
        with path.open(encoding="utf-8") as file:
            while file.read(1 << 20):
                pass
    except UnicodeDecodeError as error:
        raise InputError(f"{word}: is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    return path


def unused_notes(target: Target, **given: object) -> list[str]:
    """On the settings that `parse_target` dropped."""
    unused = [key for key, value in given.items() if value and not getattr(target, key)]
    return [f"`{key}` has no effect on {target.format} in {target.dtype}" for key in unused]


def parse_target(
    format: object,
    dtype: object = "native",
    max_shard_size: object = None,
    *,
    imatrix: str | PathLike[str] | None = None,
    name: str | None = None,
    card: Mapping[str, object] | None = None,
) -> Target:
    """Each setting is dropped where it changes no byte, so that it cannot cause a rebuild there."""
    chosen = FORMATS[parse_format(format)]
    dtype_name = parse_dtype(dtype, chosen)
    shard_bytes = DEFAULT_SHARD_BYTES if max_shard_size is None else parse_size(max_shard_size)
    if chosen.name != "gguf":
        return Target(chosen.name, dtype_name, shard_bytes if chosen.sharded else DEFAULT_SHARD_BYTES)
    if name and without_private(name) != name:
        raise InputError(
            "name: holds a token or a path of this machine, and a GGUF's name is published; choose another"
        )
    return Target(
        chosen.name,
        dtype_name,
        shard_bytes,
        split=max_shard_size is not None,
        imatrix=str(parse_path(imatrix)) if imatrix and dtype_name not in _WITHOUT_IMATRIX else None,
        name=name or None,
        card=parse_card(card or {}),
    )
