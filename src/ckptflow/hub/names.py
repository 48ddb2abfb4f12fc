"""The names of repos that results go to, and of GGUF files in them."""

import re

from ckptflow.errors import InputError
from ckptflow.records.card import REPO
from ckptflow.records.checkpoint import LEGAL
from ckptflow.records.manifest import MANIFEST

_FLOAT_LABELS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def check_repo_name(name: str) -> None:
    if not re.fullmatch(REPO, name):
        raise InputError(
            f"{name!r} is not a Hub repo name; write NAMESPACE/NAME, each of up to 96 letters, digits, '_', '-' "
            "and '.', with no '-' or '.' at either end or doubled, and no '.git' at the end"
        )


def label_of(dtype: str) -> str:
    """llama.cpp's name for a dtype. The Hub's picker and `REPO:LABEL` find a file by it."""
    return _FLOAT_LABELS.get(dtype, dtype.upper())


def gguf_name(stem: str, file: str) -> str:
    """The name in a shared repo of a GGUF result's file. `stem` is <model>[-<size>]-<LABEL>."""
    if LEGAL.fullmatch(file):
        return file
    return stem + file.removeprefix("model") if re.fullmatch(r"model[\w-]*\.gguf", file) else f"{stem}.{file}"


def model_and_label(manifest_name: str) -> tuple[str, str]:
    """Of a GGUF result in a repo."""
    model, _, label = manifest_name.removesuffix(f".{MANIFEST}").rpartition("-")
    return model, label
