"""In how many parts a CodeGen checkpoint packs Q, V and K. No config states it."""

import re
from pathlib import Path

from ckptflow.architectures.gptj import TRANSFORMERS_PARTS
from ckptflow.bindings.keys import Config
from ckptflow.errors import InputError
from ckptflow.formats.base import wants_override
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.settings import Overrides

_MP_NUM = re.compile(rb"(?m)^\s*(?:self\.)?mp_num\s*=\s*([1-9]\d{0,3})\s*(?:#.*)?$")


def _parts_in_files(checkpoint: Checkpoint, config: Config) -> int:
    """CodeGen2 1B and 3.7B have 8, in code of their own, and alone have a `head_dim` key."""
    by_config = 8 if config.get("head_dim") in (128, 256) else TRANSFORMERS_PARTS
    if not (code := checkpoint.files.get("modeling_codegen.py")):
        return by_config
    literals = set(_MP_NUM.findall(Path(code).read_bytes()))
    if len(literals) != 1:
        raise wants_override(code, "one plain value of mp_num", "qkv_parts")
    if (by_code := int(literals.pop())) != by_config and "auto_map" not in config:
        doubt = f"whether this code, which packs in {by_code} parts, was used or transformers' own"
        raise wants_override(code, doubt, "qkv_parts")
    return by_code


def qkv_parts(checkpoint: Checkpoint, config: Config, overrides: Overrides, heads: int) -> int:
    parts = overrides.qkv_parts or _parts_in_files(checkpoint, config)
    if heads % parts:
        where = checkpoint.configs["config.json"]
        raise InputError(f"{where}: {heads} heads cannot be packed in {parts} parts; check `qkv_parts`")
    return parts


def repacked_config(config: Config, architecture: str) -> Config:
    """For a result of the family, which is never packed in 8 parts."""
    kept = {key: value for key, value in config.items() if key != "head_dim"}
    is_renamed = config.get("model_type") == "codegen" and architecture == "gptj"
    return ({"tokenizer_class": "CodeGenTokenizer"} if is_renamed else {}) | kept
