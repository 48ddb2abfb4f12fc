"""A GGUF's tokenizer, as llama.cpp runs it. The test suite holds this against llama-tokenize."""

import heapq
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ckptflow.errors import InputError
from ckptflow.tokenizer import llama_cpp
from ckptflow.tokenizer.spaces import MARK_SPACES
from ckptflow.tokenizer.splitting import OTHER_NAMES, RULES, split
from ckptflow.tokenizer.vocabulary import SPACE, unspell
from ckptflow.verification.tokenizer.library import Definition
from ckptflow.verification.tokenizer.reading import Added, Reading, between_added, packed

_TYPE = gguf.TokenType
_FILLER = re.compile(r"\[PAD\d+\]")


class _Reader(gguf.GGUFReader):
    """The package's reader makes two numpy objects for each token, which takes seconds. This one makes lists."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, list[Any]] = {}  # by offset
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, int(orig_offs) + 12
        kind, count = struct.unpack_from("<IQ", data, at - 12)
        items = self.arrays[at - 12] = []
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
                items.append(str(data[start:at], "utf-8"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)
            items += numbers.tolist()
            at += numbers.nbytes
        return at - orig_offs, [], [], []

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        """Only the keys are wanted."""


def read_keys(path: str) -> dict[str, Any]:
    reader = _Reader(Path(path))
    return {
        key: field.contents() if field.types else reader.arrays[int(field.offset) + 12 + len(key.encode())]
        for key, field in reader.fields.items()
    }


def read(path: str, metadata: dict[str, Any]) -> Reading | None:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model, name = keys.get("model", "none"), keys.get("pre", "default")
    if model in ("none", "no_vocab"):
        return None
    if model == "gpt2" and name not in RULES and name not in OTHER_NAMES:
        raise InputError(f"{path}: llama.cpp cannot load its tokenizer, as it knows no pre-tokenizer {name!r}")
    texts: list[str] = keys["tokens"]
    types = keys.get("token_type") or [_TYPE.NORMAL] * len(texts)
    ids = {text: index for index, text in enumerate(texts)}
    if len(ids) < len(texts):
        raise InputError(f"{path}: llama.cpp cannot load its tokenizer, as two ids have the same token")
    strips = llama_cpp.strips_after_added_tokens(metadata.get("general.name"))
    if strips and not ids.keys() >= {"</s>", *llama_cpp.NEVER_STRIPPING}:
        raise InputError(f"{path}: llama.cpp cannot load its tokenizer, as general.name makes it expect Phi-3's tokens")
    is_absent = [kind != _TYPE.NORMAL and _is_padding(text, kind) for text, kind in zip(texts, types, strict=True)]
    matched = (_TYPE.UNKNOWN, _TYPE.CONTROL, _TYPE.USER_DEFINED)
    added = {
        text: Added(index, kind != _TYPE.USER_DEFINED, rstrip=strips and text not in llama_cpp.NEVER_STRIPPING)
        for index, (text, kind) in enumerate(zip(texts, types, strict=True))
        if kind in matched and not is_absent[index]
    }

    def piece(index: int) -> bytes:
        text, kind = texts[index], types[index]
        if kind == _TYPE.NORMAL:
            return unspell(text) if model == "gpt2" else text.replace(SPACE, " ").encode()
        return bytes.fromhex(text[3:5]) if kind == _TYPE.BYTE else text.encode() if kind in matched else b""

    reading = _algorithm(path, keys, ids, added)
    reading.tokens = [None if absent else text for text, absent in zip(texts, is_absent, strict=True)]
    reading.decode = lambda ids: b"".join(map(piece, ids)).decode(errors="replace")
    _read_ids(reading, keys, ids)
    prefix = "tokenizer.chat_template"
    named = (key for key in metadata if key == prefix or key.startswith(f"{prefix}."))
    reading.templates = {key[len(prefix) + 1 :] or "default": metadata[key] for key in named}
    return reading


def _is_padding(text: str, kind: int) -> bool:
    return kind == _TYPE.UNUSED or _FILLER.fullmatch(text) is not None


def _algorithm(path: str, keys: dict[str, Any], ids: dict[str, int], added: dict[str, Added]) -> Reading:
    if keys["model"] == "llama":
        scores, prefix = keys.get("scores") or [0.0] * len(ids), " " if keys.get("add_space_prefix", True) else ""
        encode = between_added(added, lambda text: _join_by_score((prefix + text).replace(" ", SPACE), ids, scores))
        return Reading([], added, False, encode, str, scores=scores)
    merges = packed(keys["merges"])
    if keys["model"] == "gemma4":
        model = {"type": "BPE", "byte_fallback": True}
        sections = {"normalizer": MARK_SPACES, "pre_tokenizer": split(r"[^\n]+|\n+"), "model": model}
        return Definition(path, sections, ids, merges, added).reading(is_byte_level=False)
    if (rule := RULES.get(keys.get("pre", ""))) is None:
        return Reading([], added, True, None, str, merges=merges)
    sections = {"pre_tokenizer": rule.pre_tokenizer(), "model": {"type": "BPE", "ignore_merges": rule.whole_words}}
    return Definition(path, sections, ids, merges, added).reading(is_byte_level=True)


def _join_by_score(text: str, ids: dict[str, int], scores: list[float]) -> list[int]:
    """Join the neighbours that spell the best token, the leftmost of equals, until none spell any."""
    ends = {start: start + 1 for start in range(len(text))}
    starts = {end: start for start, end in ends.items()}
    pairs: list[tuple[float, int, int]] = []

    def offer(start: int | None) -> None:
        if start is not None and (end := ends.get(ends[start])) and text[start:end] in ids:
            heapq.heappush(pairs, (-scores[ids[text[start:end]]], start, end))

    for start in ends:
        offer(start)
    while pairs:
        _, start, end = heapq.heappop(pairs)
        if start in ends and ends.get(ends[start]) == end:
            del ends[ends[start]]
            ends[start], starts[end] = end, start
            offer(starts.get(start))
            offer(start)
    pieces = (text[start:end] for start, end in ends.items())
    spelled = ([piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [ids.get(token, -1) for tokens in spelled for token in tokens]


def _read_ids(reading: Reading, keys: dict[str, Any], ids: dict[str, int]) -> None:
    model, rule = keys["model"], RULES.get(keys.get("pre", ""))
    defaults = {"bos_token_id": 1, "eos_token_id": 2} if model == "llama" else {}
    stated = defaults | {key: keys[key] for key in keys if key.endswith("_token_id") and 0 <= keys[key] < len(ids)}
    roles = {"bos": "bos_token_id", "eos": "eos_token_id", "pad": "padding_token_id"}
    reading.roles = {role: stated[key] for role, key in roles.items() if key in stated}
    adds_bos = keys.get("add_bos_token", model == "llama" or bool(rule and rule.whole_words)) or model == "gemma4"
    reading.before = (reading.roles.get("bos", -1),) if adds_bos else ()
    reading.after = (reading.roles.get("eos", -1),) if keys.get("add_eos_token") else ()
    stops = llama_cpp.stops(ids, stated)
    keyed = {stated.get(key) for key in llama_cpp.STOP_KEYS}
    reading.stops = tuple(stop for stop in stops if stop in keyed)
    reading.stops_by_name = tuple(stop for stop in stops if stop not in keyed)
