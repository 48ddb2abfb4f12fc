"""The ids of a text of any length, for measuring drift."""

from collections.abc import Iterator
from pathlib import Path

from ckptflow.errors import InputError
from ckptflow.tokenizer import VOCABULARIES, Tokenizer, side_files
from ckptflow.tokenizer.description import JSON
from ckptflow.verification.tokenizer.comparison import open_tokenizer
from ckptflow.verification.tokenizer.programs import auto_tokenizer
from ckptflow.verification.tokenizer.reading import Encoder

_CHUNK = 1 << 15  # characters; the library takes some hundred bytes for each
_CONTEXT = "a"  # put before each later chunk, so that it is not given the space that begins a text


def _chunks(text: str) -> Iterator[str]:
    """Cut before a space between two letters, where no tokenizer's word goes on."""
    start = 0
    while len(text) - start > _CHUNK:
        cuts = range(start + _CHUNK - 1, start, -1)
        end = next((at for at in cuts if text[at] == " " and (text[at - 1] + text[at + 1]).isalpha()), start + _CHUNK)
        yield text[start:end]
        start = end
    yield text[start:]


def _encoder(tokenizer: Tokenizer) -> tuple[Encoder, tuple[int, ...]] | None:
    """How to encode, and the ids that go before a text."""
    if JSON in tokenizer.files or tokenizer.kind:
        side_files.read({name: Path(path) for name, path in tokenizer.files.items()}, None)  # unchecked if verbatim
        reading = open_tokenizer(tokenizer).reading
        return (reading.encode, reading.before) if reading and reading.encode else None
    # The class that transformers chooses gives the other files their meaning.
    vocabularies = sorted(tokenizer.files.keys() & VOCABULARIES)
    if not vocabularies or (loaded := auto_tokenizer(tokenizer.files, tokenizer.files[vocabularies[0]])) is None:
        return None
    before = tuple(index for index in loaded("a").input_ids[:1] if index in loaded.all_special_ids)
    return lambda texts: [loaded(text, add_special_tokens=False, verbose=False).input_ids for text in texts], before


def encode_text(tokenizer: Tokenizer, text: str) -> list[int] | None:
    """The ids that the model is given for `text`, BOS included; None if it has no tokenizer that can be run."""
    try:
        if (found := _encoder(tokenizer)) is None:
            return None
        encode, before = found
        first, *others = _chunks(text)
        context, ids, *later = encode([_CONTEXT, first, *(_CONTEXT + chunk for chunk in others)])
    except InputError:
        if tokenizer.verbatim:  # its files are only copied, so they need not be sound
            return None
        raise
    return [*before, *ids, *(index for chunk in later for index in chunk[len(context) :])]
