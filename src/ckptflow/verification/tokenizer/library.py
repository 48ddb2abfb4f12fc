"""Runs a definition in the `tokenizers` library, as transformers and LitGPT do."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import tokenizers

from ckptflow.tokenizer.text import damaged
from ckptflow.tokenizer.vocabulary import BYTE_PIECES, MAX_TOKENS, SPACE
from ckptflow.verification.tokenizer.reading import Added, Reading, by_id, unpacked

_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


@contextmanager
def refusals_of_library(path: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The library raises these very classes, so any other is a fault of ours or of the machine.
        if type(error) not in (Exception, ValueError, msgspec.DecodeError, msgspec.ValidationError):
            raise
        raise damaged(str(path), error) from error


def build(definition: dict[str, Any]) -> Any:
    return tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition))


class Definition:
    """The sections of a tokenizer.json, with its vocabulary, merges and added tokens held apart.

    A vocabulary of 262,000 tokens takes the library 370 MiB. So each call gives it only the tokens that occur in the
    texts, and the merges that make them. With `merges` None, the model in `sections` is used whole.
    """

    def __init__(
        self,
        path: object,
        sections: dict[str, Any],
        ids: dict[str, int],
        merges: str | None,
        added: dict[str, Added],
    ) -> None:
        self.path, self.sections, self.ids, self.merges, self.added = path, sections, ids, merges, added

    def reading(self, is_byte_level: bool) -> Reading:
        with refusals_of_library(self.path):
            bare = build(self.sections | {"model": _NO_MODEL})
            before, after = self._frame()
        tokens = by_id(self.ids | {text: token.id for text, token in self.added.items()})

        def decode(ids: list[int]) -> str:
            pieces = [tokens[index] or "" for index in ids if index < len(tokens)]
            return str(bare.decoder.decode(pieces)) if bare.decoder else " ".join(pieces)

        def split(text: str) -> list[str]:
            return [word for word, _ in bare.pre_tokenizer.pre_tokenize_str(text)] if bare.pre_tokenizer else [text]

        limits = {name: value for name in ("truncation", "padding") if (value := getattr(bare, name))}
        return Reading(
            tokens, self.added, is_byte_level, self.encode, decode, split, self.merges, None, before, after, limits
        )

    def _frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        model = _NO_MODEL | {"vocab": {"a": MAX_TOKENS}}
        ids = build({"post_processor": self.sections.get("post_processor"), "model": model}).encode("a").ids
        at = ids.index(MAX_TOKENS) if MAX_TOKENS in ids else len(ids)
        return tuple(ids[:at]), tuple(ids[at + 1 :])

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.merges is None:
            return [encoding.ids for encoding in self._run(self.sections["model"], texts)]
        always = {*self.added, *BYTE_PIECES, self.sections["model"].get("unk_token")}
        letters = {token: index for token, index in self.ids.items() if len(token) == 1 or token in always}
        letters |= {text: token.id for text, token in self.added.items()}
        unmerged = self._run(self.sections["model"] | {"vocab": letters, "merges": []}, texts)
        # A word that is taken whole may have letters that are no tokens.
        words = [text.replace(" ", SPACE) for text in texts] if self.sections["model"].get("ignore_merges") else []
        occurring = self._occurring([*words, *("".join(encoding.tokens) for encoding in unmerged)])
        merges = [merge for merge in unpacked(self.merges) if merge.replace(" ", "") in occurring]
        model = self.sections["model"] | {"vocab": letters | {t: self.ids[t] for t in occurring}, "merges": merges}
        return [encoding.ids for encoding in self._run(model, texts)]

    def _occurring(self, texts: Iterable[str]) -> set[str]:
        ordered, found = sorted(self.ids), set()
        for text in texts:
            for start in range(len(text)):
                at = 0
                for end in range(start + 2, len(text) + 1):
                    part = text[start:end]
                    at = bisect_left(ordered, part, at)
                    if at == len(ordered) or not ordered[at].startswith(part):
                        break
                    if ordered[at] == part:
                        found.add(part)
        return found

    def _run(self, model: Any, texts: list[str]) -> Iterator[Any]:
        added = [{"content": text, **token._asdict()} for text, token in self.added.items()]
        with refusals_of_library(self.path):
            encoder = build(
                self.sections | {"model": model, "added_tokens": added, "truncation": None, "padding": None}
            )
            for text in texts:
                yield encoder.encode(text, add_special_tokens=False)
