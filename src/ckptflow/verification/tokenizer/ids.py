"""Compares two tokenizers' vocabularies, and the ids that they give to texts."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from unicodedata import normalize

from ckptflow.errors import some
from ckptflow.tokenizer.llama_cpp import SHOWN
from ckptflow.tokenizer.splitting import RULES
from ckptflow.tokenizer.vocabulary import SPACE
from ckptflow.verification.tokenizer.library import Definition
from ckptflow.verification.tokenizer.reading import Finding, Reading

# Plain prose hides a wrong rule for splitting text; each of the others shows some difference between rules.
PROBES = (
    "The quick brown fox jumps over the lazy dog.",
    "def f(x):\n    if x >= 10:\n\t\treturn {'a': [x**2, -1.5e-3]}  # done\n\n\n",
    "1234567890123 + 3.14159 = 2024-01-31, 1,000,000 ½ ٣٤",
    "two spaces  12 and three   3, then many                     x",
    "I'LL say it's THEY'RE, we'Ve 'tis camelCase HTTPServer",
    "line one\r\nline two\r\n\r\n  \nthree();\r\n//x",
    "trailing spaces   ",
    "naïve café, Ærøskøbing, Straße, Привет, Ελλάδα",
    "日本語のテキスト、中文文本。한국어",
    "🙂 👩‍👩‍👧 🇫🇷!!! ...",
)
_MARKS = "नमस्ते दुनिया"
_LEADING_SPACES = "  leading spaces"
_DECOMPOSED = normalize("NFD", "café ﬁn")
_SAMPLED_TOKENS = 1000
_SAMPLED_ADDED = 300
# llama.cpp's converter makes control tokens of these, special or not.
_LOOKS_SPECIAL = re.compile("<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>|<2mass>|\\[@BOS@\\]")


def _spelling(token: str | None) -> str | None:
    """Converters write a space for SentencePiece's mark in added tokens, and a tab for Gemma's byte piece."""
    return token and token.replace(SPACE, " ").replace("<0x09>", "\t")


def vocabulary_difference(source: Reading, converted: Reading, size: int, *, with_added: bool) -> str | None:
    """Compares all that both sides state; a sample of text would miss a single changed entry."""
    skipped = set() if with_added else {token.id for side in (source, converted) for token in side.added.values()}
    differing = [
        (index, expected, found)
        for index, (expected, found) in enumerate(zip_longest(source.tokens[:size], converted.tokens[:size]))
        if expected != found and _spelling(expected) != _spelling(found) and index not in skipped
        if not (expected is None and found == f"[PAD{index}]")
    ]
    if differing:
        index, expected, found = differing[0]
        is_added = expected in source.added or found in converted.added
        what = "added tokens differ" if is_added else "vocabulary differs"
        return (
            f"the tokenizer's {what}: id {index} is {found!r}, the source's is {expected!r} ({len(differing):,} in all)"
        )
    if None not in (source.merges, converted.merges) and source.merges != converted.merges:
        return "the tokenizer's merges differ from the source's"
    scored = zip(source.tokens, source.scores or (), converted.scores or (), strict=False)
    if any(expected != found and token is not None and token not in source.added for token, expected, found in scored):
        return "the tokenizer's scores differ from the source's"
    return None


def compare_added(source: Reading, converted: Reading, size: int, has_gguf: bool) -> Iterator[Finding]:
    """Programs hide special tokens from their output, and match added ones whole."""
    expected, found = ({token.id: token.special for token in side.added.values()} for side in (source, converted))
    changed = []
    for index in sorted(index for index in expected.keys() | found.keys() if index < min(size, len(source.tokens))):
        text, pair = source.tokens[index] or "", {expected.get(index), found.get(index)}
        if len(pair) == 1 or not text:
            continue
        is_user_piece = pair == {None, False} and _may_be_user_piece(text, converted if index in expected else source)
        is_promoted = found.get(index) and _LOOKS_SPECIAL.fullmatch(text)
        is_retyped_by_custom = has_gguf and pair == {True, False} and (text in SHOWN or is_promoted)
        is_unknown = text == "<unk>" and pair == {None, True}  # transformers may list it as ordinary
        if not (is_user_piece or is_retyped_by_custom or is_unknown):
            changed.append(text)
    if changed:
        yield Finding(
            f"the tokenizer's added tokens differ: {some(changed)} changed between special, added and ordinary"
        )


def _may_be_user_piece(text: str, reading: Reading) -> bool:
    """A tokenizer.json may make SentencePiece's user-defined pieces by merges, or isolate them, without adding them."""
    if reading.is_byte_level:
        return False
    return SPACE in text.replace(" ", SPACE) or bool(reading.split and text in reading.split(f"a{text}a"))


def _words(reading: Reading) -> list[list[str]] | None:
    return [reading.split(text) for text in (*PROBES, _MARKS)] if reading.split and reading.is_byte_level else None


def _follows_a_known_rule(reading: Reading) -> bool:
    definitions = ({"pre_tokenizer": rule.pre_tokenizer()} for rule in set(RULES.values()))
    return _words(reading) in (_words(Definition("", rule, {}, "", {}).reading(True)) for rule in definitions)


def compare_encoding(source: Reading, converted: Reading, texts: list[str]) -> Iterator[Finding]:
    if source.encode is None or converted.encode is None:
        if _follows_a_known_rule(source):
            yield Finding("the pre-tokenizer is not named, or is not the source's")
        else:
            yield Finding("text was not encoded, as ckptflow cannot reproduce the pre-tokenizer", fails=False)
        return
    found_ids = converted.encode(texts)
    for text, expected, found in zip(texts, source.encode(texts), found_ids, strict=True):
        if expected != found:
            at = next(index for index, (a, b) in enumerate(zip_longest(expected, found)) if a != b)
            yield Finding(
                f"the tokenizer's token ids differ on {text[:60]!r} from position {at}: {found[at : at + 5]}, "
                f"the source's are {expected[at : at + 5]}"
            )
            return
    added = {token.id for token in source.added.values()}  # each library shows these in its own way
    for text, all_ids in zip(PROBES, found_ids, strict=False):
        ids = [index for index in all_ids if index not in added]
        if (decoded := converted.decode(ids)).lstrip(" ") not in (text, source.decode(ids).lstrip(" ")):
            yield Finding(f"the tokenizer decodes the ids of {text[:60]!r} as {decoded[:60]!r}")
            return
    if None not in (words := (_words(source), _words(converted))) and words[0] != words[1]:
        yield Finding("the pre-tokenizer splits text into other words than the source's does")


def plain_texts(source: Reading, converted: Reading, *, is_exact: bool) -> list[str]:
    """The probes, then ordinary tokens from all over the vocabulary.

    Unless the comparison `is_exact`, this leaves out what the ports of one tokenizer are known to disagree on.
    """
    added = {text: token for side in (source, converted) for text, token in side.added.items()}
    step = max(1, len(source.tokens) // _SAMPLED_TOKENS)
    ordinary = (index for index in range(0, len(source.tokens), step) if source.tokens[index] is not None)
    words = [source.decode([index]) for index in ordinary if source.tokens[index] not in added]
    samples = [normalize("NFC", f"a{word}{word}") for word in words if word.isprintable() and "\ufffd" not in word]
    one_sided = [text for text in added if (text in source.added) != (text in converted.added)]
    extras = [_LEADING_SPACES] if is_exact or source.is_byte_level or not _adds_space(source) else []
    extras += [_DECOMPOSED] if is_exact else []
    return [*PROBES, *extras, *(text for text in samples if not any(token in text for token in one_sided))]


def _adds_space(reading: Reading) -> bool:
    (ids,) = reading.encode(["a"]) if reading.encode else ([],)
    return bool(ids) and (reading.tokens[ids[0]] or "").startswith(SPACE)


def added_texts(source: Reading, converted: Reading, size: int, *, is_exact: bool) -> list[str]:
    """Added tokens, alone and amid text."""
    shared = [text for text, token in source.added.items() if token.id < size and text in converted.added]
    step = len(shared) // _SAMPLED_ADDED + 1
    sampled = list(dict.fromkeys([*shared[:50], *shared[::step], *shared[-50:]]))
    if is_exact:
        return [f"a {text} b{text}\n" for text in sampled]
    if not source.is_byte_level and _adds_space(source):  # the ports disagree on the space after an added token
        return [text for text in sampled if source.added[text].special and not source.added[text].normalized]
    # llama.cpp has no key for stripping; it is a fault only where it strips and the source does not.
    comparable = [t for t in sampled if not any(source.added[t].strips) and (source.is_byte_level or SPACE not in t)]
    return [f"a {text} b{text}\n" for text in comparable]
