"""Small JSON and YAML files: users' configs, and the records that stages hand to each other."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckptflow.errors import InputError

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 16 << 20
MAX_JSON_VALUES = 1_000_000
MAX_YAML_BYTES = 1 << 20


def _check_limit(path: Path, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InputError(f"{path}: {count:,} {unit} is past the limit of {limit:,}; check that it is the right file")


def read_mapping(path: Path) -> dict[str, Any]:
    """Parse a JSON or YAML file, by its suffix, that someone else wrote."""
    is_yaml = path.suffix in (".yaml", ".yml")
    _check_limit(path, path.stat().st_size, "bytes", MAX_YAML_BYTES if is_yaml else MAX_DOCUMENT_BYTES)
    document = _parse_yaml(path) if is_yaml else _parse_json(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a mapping of names to values; correct it or fetch it again")
    return document


def _parse_json(path: Path) -> object:
    import json  # unlike msgspec, takes the NaN that Python writers emit

    content = path.read_bytes()
    _check_limit(path, sum(map(content.count, b",[{")), "values", MAX_JSON_VALUES)  # before parsing costs memory
    try:
        return json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}; correct it or fetch it again") from error


def _parse_yaml(path: Path) -> object:
    import yaml

    try:
        return yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error


def as_type(value: object, kind: type[T], where: object) -> T:
    """Check parsed data against a type; numbers written as text are taken as numbers."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InputError(f"{where}: {error}; correct that value") from error


def to_json(value: object) -> bytes:
    """Indented JSON with sorted keys, so that equal values give equal bytes."""
    return msgspec.json.format(msgspec.json.encode(value, order="deterministic"), indent=2) + b"\n"


def read_record(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not a valid {kind.__name__.lower()} record: {error}") from error


def write_record(path: Path, record: object) -> None:
    """Replace `path` atomically, flushed to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(to_json(record))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
