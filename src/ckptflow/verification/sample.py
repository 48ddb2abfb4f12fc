"""The input of the forward passes."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import InputError
from ckptflow.tokenizer import Tokenizer
from ckptflow.verification.tokenizer import encode_text

TEXT_TOKENS, SPREAD_TOKENS = 64, 16
WINDOW_TOKENS = 512
_PIECE_CHARACTERS = 1 << 17
PASSAGE = (
    "The ferry left the harbour a little after six, and by then the rain had stopped. Maria counted the crates twice, "
    "because the invoice listed 48 and she could find only 45. Nobody on board knew where the others had gone. "
    '"We can ask at the next port," the captain said, "but the office closes at noon." She wrote the numbers in her '
    "notebook, made some tea, and sat down to read about how tides are caused by the pull of the moon and the sun. "
    "When the two are in line, the water rises higher than usual, and sailors call this a spring tide."
)


class Sample(NamedTuple):
    tokens: list[int]
    positions: list[int]
    run: int  # how many tokens lie in a row from the start; drift is measured on those
    is_text: bool = True


def _ids(tokenizer: Tokenizer, text: str, vocab: int) -> list[int]:
    return [token for token in encode_text(tokenizer, text) or () if token < vocab]


def default_sample(tokenizer: Tokenizer, vocab: int, context: int | None) -> Sample:
    """The passage, then seeded tokens that are spread to the end of the context, where a wrong RoPE shows most.

    A token sees only those before it, so the spread ones do not change the passage's logits.
    """
    context, generator = context or TEXT_TOKENS + SPREAD_TOKENS, random.Random(0)
    text = _ids(tokenizer, PASSAGE, vocab)[: min(TEXT_TOKENS, context)]
    run = len(text) or min(TEXT_TOKENS, context)
    spread = min(SPREAD_TOKENS, context - run)
    positions = [*range(run), *(run - 1 + (context - run) * (n + 1) // spread for n in range(spread))]
    return Sample(text + [int(generator.random() * vocab) for _ in positions[len(text) :]], positions, run, bool(text))


def _pieces(path: Path) -> Iterator[str]:
    """Cut at the ends of lines where there are any, so that words stay whole."""
    with path.open(encoding="utf-8-sig") as file:
        try:
            while piece := file.read(_PIECE_CHARACTERS):
                yield piece + file.readline(_PIECE_CHARACTERS)
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: is not UTF-8 text") from error


def text_windows(path: Path, tokenizer: Tokenizer, vocab: int, context: int | None) -> Iterator[Sample]:
    """The user's text, in windows that each start as a prompt does."""
    if (start := encode_text(tokenizer, "")) is None:
        raise InputError(f"{path}: the model has no tokenizer that can encode this text; give it one, or give no text")
    size, waiting = max(1, min(WINDOW_TOKENS, context or WINDOW_TOKENS) - len(start)), list[int]()

    def window(ids: list[int]) -> Sample:
        return Sample(start + ids, list(range(len(start + ids))), len(start + ids))

    for piece in _pieces(path):
        waiting += _ids(tokenizer, piece, vocab)[len(start) :]
        full = len(waiting) - len(waiting) % size
        yield from (window(waiting[top : top + size]) for top in range(0, full, size))
        del waiting[:full]
    if waiting:
        yield window(waiting)
