"""A tokenizer as its program sees it."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, NamedTuple

Encoder = Callable[[list[str]], list[list[int]]]


class Finding(NamedTuple):
    message: str
    fails: bool = True


class Added(NamedTuple):
    """A token that is matched whole, before the text is split."""

    id: int
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    @property
    def strips(self) -> tuple[bool, bool, bool]:
        return self.lstrip, self.rstrip, self.single_word


@dataclass
class Reading:
    tokens: list[str | None]  # by id
    added: dict[str, Added]
    is_byte_level: bool
    encode: Encoder | None  # without BOS or EOS; None if we cannot reproduce how the text is split
    decode: Callable[[list[int]], str]
    split: Callable[[str], list[str]] | None = None  # into the words that are merged one by one
    merges: str | None = None  # as `packed` joins them
    scores: list[float] | None = None
    before: tuple[int, ...] = ()  # the ids put around every text
    after: tuple[int, ...] = ()
    limits: dict[str, Any] = field(default_factory=dict)  # truncation and padding, where they are on
    roles: dict[str, int] = field(default_factory=dict)  # the ids that are named as bos, eos, pad and so on
    stops: tuple[int, ...] = ()  # those that the vocabulary's own file states
    stops_by_name: tuple[int, ...] = ()  # those that llama.cpp adds, knowing their text
    templates: dict[str, str] = field(default_factory=dict)


def packed(merges: Iterable[str]) -> str:
    """Half a million merges take 35 MiB as a list, and 10 as one text."""
    text = StringIO(newline="")
    text.writelines(f"{merge}\0" for merge in merges)
    return text.getvalue()


def unpacked(merges: str) -> Iterator[str]:
    return (match[0] for match in re.finditer("[^\0]+", merges))


def by_id(ids: dict[str, int]) -> list[str | None]:
    tokens: list[str | None] = [None] * (max(ids.values(), default=-1) + 1)
    for token, index in ids.items():
        tokens[index] = token
    return tokens


def between_added(added: dict[str, Added], encode: Callable[[str], list[int]]) -> Encoder:
    """Cut each text at the added tokens, and encode each stretch between them as a text of its own."""
    cut = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True))) or '(?!)'})")

    def encode_one(text: str) -> list[int]:
        parts, ids = cut.split(text), []
        for at, part in enumerate(parts):
            if at % 2:
                ids.append(added[part].id)
                continue
            stretch = part.lstrip() if at and added[parts[at - 1]].rstrip else part
            stretch = stretch.rstrip() if at + 1 < len(parts) and added[parts[at + 1]].lstrip else stretch
            ids += encode(stretch) if stretch else []
        return ids

    return lambda texts: [encode_one(text) for text in texts]
