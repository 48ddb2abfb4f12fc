"""Tells containers apart by their first bytes, and names what often lies in their place."""

import re
from pathlib import Path

from ckptflow.errors import InputError

TORCH_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
LLMC_MAGIC = 20240326
_OTHER_LLMC_FILES = {
    20240327: "debug-state",
    20240527: "optimizer-state",
    20240328: "tokenizer",
    20240803: "LLaMA",
    20240520: "token-shard",
    20240801: "token-shard",
    20240522: "evaluation-data",
}


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def refuse_placeholder(path: Path) -> None:
    head = _first_bytes(path)
    if not head:
        raise InputError(f"{path}: the file is empty; download or copy it again")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise InputError(f"{path}: this is an HTML page, probably a login or error page; download the raw file")


def container_of(path: Path) -> str:
    refuse_placeholder(path)
    head = _first_bytes(path)
    magic = int.from_bytes(head[:4], "little")
    if head.startswith(b"GGUF"):
        return "gguf"
    if magic == LLMC_MAGIC:
        return "flat"
    if head.startswith(b"PK\x03\x04"):
        return "torch-zip"
    if head.startswith(b"\x80") and TORCH_LEGACY_MAGIC in head[:24]:
        return "torch-legacy"
    if re.fullmatch(rb"[\t\n\r -~]+", head):
        raise InputError(f"{path}: holds text ({head[:40].decode()!r}), not weights; name or download the weight file")
    if head[8:9] == b"{" or path.suffix == ".safetensors":
        return "safetensors"
    if magic in _OTHER_LLMC_FILES:
        raise InputError(
            f"{path}: this is llm.c's {_OTHER_LLMC_FILES[magic]} file; only its GPT-2 weights can be read, "
            "from a file such as gpt2_124M.bin or model_<step>.bin"
        )
    raise InputError(
        f"{path}: bad magic number ({head[:4].hex(' ')}): not a safetensors, torch, GGUF or llm.c checkpoint; "
        "unpack it if it is compressed, or download it again"
    )
