"""Settings as people type them, in a config file, on the command line or in a call."""

import re
from collections.abc import Iterable, Mapping

from ckptflow.errors import InputError, RefusalError, unknown
from ckptflow.formats import FORMATS
from ckptflow.records.documents import as_type
from ckptflow.records.settings import DEFAULT_SHARD_BYTES, LEVELS, Level, Overrides, Target

DTYPES = ("native", "float32", "float16", "bfloat16", "q8_0", "q4_0")
_DTYPE_SPELLINGS = {
    **{name: name for name in DTYPES},
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


def parse_format(word: object) -> str:
    spellings = {name.replace("-", ""): name for name in FORMATS} | {"huggingface": "hf"}
    if name := spellings.get(re.sub(r"[-_. ]", "", str(word).lower())):
        return name
    raise unknown("format", word, FORMATS)


def parse_dtype(word: object) -> str:
    if name := _DTYPE_SPELLINGS.get(str(word).strip().lower().removeprefix("torch.")):
        return name
    raise unknown("dtype", word, DTYPES)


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


def parse_assignments(words: Iterable[str]) -> dict[str, str]:
    """`--set KEY=VALUE`."""
    pairs = [word.partition("=") for word in words]
    if bad := [key for key, equals, _ in pairs if not equals]:
        raise InputError(f"--set {bad[0]}: write it as KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in pairs}


def parse_target(format: object, dtype: object = "native", max_shard_size: object = None) -> Target:
    """`max_shard_size` is ignored for a format that has no shards, so that it cannot cause a rebuild there."""
    chosen, dtype_name = FORMATS[parse_format(format)], parse_dtype(dtype)
    if dtype_name not in ("native", *chosen.dtypes):
        raise RefusalError(f"{chosen.name} cannot hold {dtype_name}; it holds {', '.join(chosen.dtypes)}")
    shard_bytes = DEFAULT_SHARD_BYTES if max_shard_size is None else parse_size(max_shard_size)
    return Target(chosen.name, dtype_name, shard_bytes if chosen.sharded else DEFAULT_SHARD_BYTES)
