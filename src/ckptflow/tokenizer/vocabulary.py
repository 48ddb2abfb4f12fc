"""One form for every tokenizer: each kind of file is read into it and written from it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from ckptflow.errors import InputError
from ckptflow.tokenizer.description import TokenIds
from ckptflow.tokenizer.text import damaged

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # SentencePiece's numbering, which GGUF shares
ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # matched whole, before the text is split

STRIP_FLAGS = ("lstrip", "rstrip", "single_word")  # these make an added token's match depend on the text around it

MAX_TOKENS = 1 << 22
SPACE = "▁"
BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + rank for rank, byte in enumerate(_INVISIBLE)}
_READING = {letter: byte for byte, letter in _SPELLING.items()}


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def unspell(token: str) -> bytes:
    return token.translate(_READING).encode("latin-1", "replace")


def filler(index: int) -> str:
    """The name of an id that has no token."""
    return f"[PAD{index}]"


@dataclass
class Vocabulary:
    path: Path
    scheme: Literal["bytes", "pieces", "other"]  # byte-level BPE, SentencePiece, or neither
    tokens: list[str]  # by id
    types: list[int]
    merges: list[str] | None = None  # "left right", best first; None where the file has scores or ranks instead
    scores: list[float] | None = None
    ids: TokenIds = field(default_factory=TokenIds)
    add_bos: bool = False
    add_eos: bool = False
    long_prefix: tuple[int, ...] = ()  # the ids put before every text, where there are several
    unknown: int | None = None
    rule: str | None = None  # bytes: llama.cpp's name for the way text is split
    whole_words: bool = False  # bytes: a word that is a token is taken without merging
    nfc: bool = False  # bytes: accents are composed first
    space_prefix: bool = False  # the text is given a leading space
    irregular_prefix: bool = False  # pieces: but not always after an added token, or before another space
    unigram: bool = False
    normalizers: list[dict[str, Any]] = field(default_factory=list)  # pieces: as tokenizer.json spells them
    stripping: dict[str, set[str]] = field(default_factory=dict)  # added token -> those of STRIP_FLAGS that it sets
    splits_special_tokens: bool = False  # their text in a prompt is taken for ordinary text
    spaced: set[str] = field(default_factory=set)  # pieces: the added tokens in which SPACE matches a space
    amendments: dict[str, Any] = field(default_factory=dict)  # the sections of tokenizer.json that the config changes
    obstacle: str | None = None  # why these fields do not define the tokenizer fully

    def add(self, index: int, token: str, token_type: int, path: Path) -> None:
        self.grow(index + 1, path)
        self.tokens[index], self.types[index] = token, UNKNOWN if self.types[index] == UNKNOWN else token_type

    def grow(self, size: int, path: Path) -> None:
        if size > MAX_TOKENS:
            raise InputError(f"{path}: token id {size - 1:,} is past the limit of {MAX_TOKENS:,} tokens")
        missing = range(len(self.tokens), size)
        self.tokens += map(filler, missing)
        self.types += [UNUSED] * len(missing)
        if self.scores is not None:
            self.scores += [0.0] * len(missing)

    def find(self, token: str | None) -> int | None:
        try:
            return None if token is None else self.tokens.index(token)
        except ValueError:
            return None

    def name(self, index: int | None) -> str | None:
        return self.tokens[index] if index is not None and index < len(self.tokens) else None

    def of_type(self, *types: int) -> dict[str, int]:
        return {self.tokens[index]: index for index, token_type in enumerate(self.types) if token_type in types}

    @property
    def byte_fallback(self) -> bool:
        return self.types.count(BYTE) == len(BYTE_PIECES)

    def all_merges(self) -> Iterator[str]:
        """The stated merges, or those that scores or ranks imply: every way to join two tokens into a third."""
        if self.merges is not None:
            yield from self.merges
            return
        normal, scores = self.of_type(NORMAL), self.scores
        # On equal scores SentencePiece joins the leftmost pair, so the longest token keeps growing.
        best_first = sorted(normal, key=lambda token: (-scores[normal[token]], -len(token))) if scores else normal
        for token in best_first:
            for cut in range(len(token) - 1, 0, -1):
                if token[:cut] in normal and token[cut:] in normal:
                    yield f"{token[:cut]} {token[cut:]}"

    def all_scores(self) -> list[float]:
        """The stated scores, or those that the merges imply."""
        if self.scores is not None:
            return self.scores
        joined = dict.fromkeys(merge.replace(" ", "") for merge in self.all_merges())
        ranks = {token: rank for rank, token in enumerate(joined)}
        return [-float(ranks.get(token, len(ranks))) for token in self.tokens]

    def unmerged(self, tokens: Iterable[str]) -> Iterator[list[str]]:
        """What the merges make of each of these tokens' own text, where that is not the token."""
        ranks = {merge: rank for rank, merge in enumerate(self.all_merges())}
        never = len(ranks) + 1
        for token in tokens:
            parts = list(token)
            pairs = [ranks.get(f"{left} {right}", never) for left, right in pairwise(parts)]
            while pairs and (best := min(pairs)) != never:
                at = pairs.index(best)
                parts[at] += parts.pop(at + 1)
                del pairs[at]
                if at:
                    pairs[at - 1] = ranks.get(f"{parts[at - 1]} {parts[at]}", never)
                if at < len(pairs):
                    pairs[at] = ranks.get(f"{parts[at]} {parts[at + 1]}", never)
            if pairs:
                yield parts


def by_id(path: Path, scheme: Literal["bytes", "pieces", "other"], ids: Mapping[str, int]) -> Vocabulary:
    """The vocabulary of a token -> id map, whose ids may have gaps."""
    if not ids or len(set(ids.values())) < len(ids):
        raise damaged(path, "two tokens share an id" if ids else "it has no tokens")
    if list(ids.values()) == list(range(len(ids))):
        return Vocabulary(path, scheme, list(ids), [NORMAL] * len(ids))
    vocabulary = Vocabulary(path, scheme, [], [])
    vocabulary.grow(max(ids.values()) + 1, path)
    for token, index in ids.items():
        vocabulary.tokens[index], vocabulary.types[index] = token, NORMAL
    return vocabulary
