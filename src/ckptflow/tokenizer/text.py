"""The text files of a tokenizer, as editors and Git on Windows may leave them."""

from codecs import BOM_UTF8
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import TypeVar

import msgspec

from ckptflow.errors import InputError

T = TypeVar("T")


def plain(content: bytes) -> bytes:
    """Without a byte-order mark or CRLF, at which tokenizer libraries fail or misread merges."""
    content = content.removeprefix(BOM_UTF8)
    return content.replace(b"\r\n", b"\n") if b"\r" in content else content


def _mapped(path: Path) -> mmap | bytes:
    """A tokenizer.json may have 33 MB. Once freed, a mapping leaves the process, where a copy may stay in its heap."""
    with path.open("rb") as file:
        return mmap(file.fileno(), 0, access=ACCESS_READ) if path.stat().st_size else b""


def is_plain(path: Path) -> bool:
    content = _mapped(path)
    return content[: len(BOM_UTF8)] != BOM_UTF8 and content.find(b"\r\n") < 0


def damaged(path: Path | str, cause: object) -> InputError:
    return InputError(f"{path}: damaged tokenizer file ({cause}); fetch it again, or set `tokenizer` to another")


def read_text(path: Path) -> str:
    try:
        return plain(path.read_bytes()).decode()
    except UnicodeDecodeError as error:
        raise damaged(path, "not UTF-8 text") from error


def read_json(path: Path, kind: type[T]) -> T:
    try:
        content = _mapped(path)
        start = len(BOM_UTF8) if content[: len(BOM_UTF8)] == BOM_UTF8 else 0
        return msgspec.json.decode(memoryview(content)[start:], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, error) from error
