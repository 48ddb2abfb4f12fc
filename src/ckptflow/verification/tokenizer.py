"""Check that a converted model's tokenizer, chat templates and stop ids are the source's."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from ckptflow.errors import some
from ckptflow.records.documents import read_mapping
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer import TokenIds, Tokenizer, describe
from ckptflow.tokenizer.description import CONFIG, GENERATION, MODEL
from ckptflow.tokenizer.encoders import encode
from ckptflow.tokenizer.gguf_keys import STOP_KEYS
from ckptflow.tokenizer.reading import load
from ckptflow.tokenizer.splitting import RULES
from ckptflow.tokenizer.text import plain
from ckptflow.tokenizer.vocabulary import ADDED_TYPES, BYTE, NORMAL, SPACE, Vocabulary, unspell

# Plain prose hides a wrong rule for splitting text; each of these shows some difference between rules.
PROBES = (
    "The quick brown fox jumps over the lazy dog.",
    "def f(x):\n    if x >= 10:\n\t\treturn {'a': [x**2, -1.5e-3]}  # done\n\n\n",
    "1234567890123 + 3.14159 = 2024-01-31, 1,000,000 ½ ٣٤",
    "two spaces  12 and three   3, then many                     x",
    "I'LL say it's THEY'RE, we'Ve 'tis",
    "line one\r\nline two\r\n\r\n  \nthree();\r\n",
    "trailing spaces   ",
    "naïve café, Ærøskøbing, Straße, Привет, Ελλάδα",
    "日本語のテキスト、中文文本。한국어",
    "🙂 👩‍👩‍👧 🇫🇷!!! ...",
)
LEADING_SPACES = "  leading spaces"
SAMPLED_TOKENS = 1000


class Finding(NamedTuple):
    message: str
    fails: bool = True


def compare_tokenizers(
    source: Tokenizer, converted: Tokenizer, rows: int, format: str = "hf"
) -> tuple[list[str], list[str]]:
    """The failures, and notes on what could not be compared or held."""
    findings = [*_compare_stops(source, converted, rows)]
    if converted.size > rows:
        findings.append(Finding(f"the tokenizer has {converted.size:,} ids, but the embedding has {rows:,} rows"))
    if source.kind is None and source.copied and converted.copied:
        findings += map(Finding, compare_copies(source, converted.files))
    elif source.kind is None or converted.kind is None:
        side = "source" if source.kind is None else "converted model"
        findings.append(Finding(f"the {side} has no tokenizer, so none was compared", fails=False))
    else:
        findings += _compare_contents(source, converted)
        if MODEL in converted.files and converted.kind == "tokenizer.json":
            # lit-llama and Meta's code read this file, whatever lies beside it.
            findings += _compare_model(
                _model_alone(source) if MODEL in source.files else source, _model_alone(converted)
            )
    return [f.message for f in findings if f.fails], [f.message for f in findings if not f.fails]


def _content(name: str, path: str) -> object:
    return without_private(read_mapping(Path(path))) if name == CONFIG else plain(Path(path).read_bytes())


def compare_copies(source: Tokenizer, converted: Mapping[str, str]) -> Iterator[str]:
    """For a tokenizer that we do not read, the bytes are all there is to compare."""
    for name in [name for name in source.files if source.verbatim or name != GENERATION]:  # it may gain stop ids
        if name not in converted:
            yield f"the tokenizer's {name} is lost"
        elif _content(name, source.files[name]) != _content(name, converted[name]):
            yield f"the tokenizer's {name} differs from the source's"


def _is_bare(tokenizer: Tokenizer) -> bool:
    """Whether this is a format with no place for more than tokenizer.model."""
    return tokenizer.files.keys() <= {MODEL} and tokenizer.gguf is None and tokenizer.stated == TokenIds()


def _model_alone(tokenizer: Tokenizer) -> Tokenizer:
    return describe({MODEL: tokenizer.files[MODEL]}, TokenIds(), None, scaled_rope=tokenizer.scaled_rope)


def _vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    vocabulary = load(tokenizer).vocabulary
    assert vocabulary is not None
    return vocabulary


def _required_stops(source: Tokenizer, converted: Tokenizer) -> tuple[int, ...]:
    """The source's stop ids that the converted model has a place for."""
    if converted.kind == "gguf":
        is_full = len(converted.ids.stops) == len(STOP_KEYS) < len(source.ids.stops)
        return () if is_full else source.ids.stops
    if converted.stated == TokenIds():  # its config holds no ids
        return () if _is_bare(converted) else source.generation_stops
    return source.ids.stops if converted.kind else source.generation_stops + source.stated.stops


def _compare_stops(source: Tokenizer, converted: Tokenizer, rows: int) -> Iterator[Finding]:
    lost = [stop for stop in source.ids.stops if stop not in converted.ids.stops]
    required = _required_stops(source, converted)
    if missing := [stop for stop in lost if stop in required]:
        yield Finding(f"stop ids are lost: {some(missing)}")
    elif lost:
        yield Finding(f"stop ids have no place here: {some(lost)}", fails=False)
    if ignored := [stop for stop in source.generation_stops if stop not in (*converted.generation_stops, *lost)]:
        yield Finding(f"generation would not stop at {some(ignored)}, as {GENERATION} does not list it")
    if gained := [stop for stop in converted.ids.stops if stop < rows and stop not in source.ids.stops]:
        yield Finding(f"stop ids that the source does not state: {some(gained)}", fails=False)


def _compare_contents(source: Tokenizer, converted: Tokenizer) -> Iterator[Finding]:
    has_room = not _is_bare(converted)
    expected, expected_templates = _vocabulary(source), load(source).templates
    found, templates = _vocabulary(converted), load(converted).templates
    for name in sorted(expected_templates.keys() | templates.keys()):
        if name not in templates:
            yield Finding(f"the chat template {name!r} {'is lost' if has_room else 'has no place here'}", has_room)
        elif name not in expected_templates:
            yield Finding(f"the chat template {name!r} is not from the source", fails=False)
        elif templates[name] != expected_templates[name]:
            yield Finding(f"the chat template {name!r} differs from the source's")
    if (ours := _frame(converted, found)) != (theirs := _frame(source, expected)):
        yield Finding(f"the ids put before and after each text (BOS, EOS) are {ours}; the source's: {theirs}", has_room)
    if difference := _token_difference(expected, found, ADDED_TYPES):
        yield Finding(f"the added tokens differ: {difference}", has_room)
    yield from _compare_encoding(source, converted, expected, found)


def _compare_model(source: Tokenizer, model: Tokenizer) -> Iterator[Finding]:
    for finding in _compare_encoding(source, model, _vocabulary(source), _vocabulary(model)):
        yield finding._replace(message=f"{MODEL}: {finding.message}")


def _frame(tokenizer: Tokenizer, vocabulary: Vocabulary) -> tuple[int | None, int | None]:
    return tokenizer.ids.bos if vocabulary.add_bos else None, tokenizer.ids.eos if vocabulary.add_eos else None


def _token_difference(expected: Vocabulary, found: Vocabulary, types: tuple[int, ...]) -> str | None:
    def tokens(vocabulary: Vocabulary) -> Iterator[str | None]:
        return (
            token if kind in types else None for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        )

    pairs = enumerate(zip_longest(tokens(expected), tokens(found)))
    differing = ((index, theirs, ours) for index, (theirs, ours) in pairs if theirs != ours)
    for index, theirs, ours in differing:
        return f"id {index} is {ours!r}, the source's is {theirs!r} ({1 + sum(1 for _ in differing):,} in all)"
    return None


def _definition_difference(expected: Vocabulary, found: Vocabulary, embedded: bool) -> str | None:
    """Compares all that both sides state; a sample of text would miss a single changed entry."""
    if difference := _token_difference(expected, found, (NORMAL, BYTE)):
        return f"the vocabulary differs: {difference}"
    if None not in (expected.merges, found.merges) and expected.merges != found.merges:
        return "the tokenizer's merges differ from the source's"
    scored = zip(expected.types, expected.scores or (), found.scores or (), strict=False)
    if any(kind == NORMAL and theirs != ours for kind, theirs, ours in scored):
        return "the tokenizer's scores differ from the source's"
    comparable = found.rule in RULES or (embedded and found.rule is None)
    if expected.rule in RULES and comparable and found.rule != expected.rule:
        return f"the pre-tokenizer is {found.rule or 'not named'}; the source's is {expected.rule}"
    return None


def _compare_encoding(
    source: Tokenizer, converted: Tokenizer, expected: Vocabulary, found: Vocabulary
) -> Iterator[Finding]:
    if difference := _definition_difference(expected, found, embedded=converted.kind == "gguf"):
        yield Finding(difference)
        return
    texts = _texts(source, expected, converted, found)
    wanted, given = encode(source, expected, texts), encode(converted, found, texts)
    if wanted is None or given is None:
        rule = (expected if wanted is None else found).rule or "unnamed"
        yield Finding(f"text was not encoded, as ckptflow cannot reproduce the pre-tokenizer ({rule})", fails=False)
        return
    for text, theirs, ours in zip(texts, wanted, given, strict=True):
        if theirs != ours:
            at = next(index for index, (a, b) in enumerate(zip_longest(theirs, ours)) if a != b)
            yield Finding(
                f"token ids differ on {text[:60]!r} from position {at}: {ours[at : at + 5]}, "
                f"the source's are {theirs[at : at + 5]}"
            )
            return


def _texts(source: Tokenizer, expected: Vocabulary, converted: Tokenizer, found: Vocabulary) -> list[str]:
    """The probes, ordinary tokens from all over the vocabulary, and the added tokens that both sides match."""
    texts = [*PROBES, *([LEADING_SPACES] if expected.absorbs_space == found.absorbs_space else [])]
    samples, step = [], max(1, len(expected.tokens) // SAMPLED_TOKENS)
    for token, kind in zip(expected.tokens[::step], expected.types[::step], strict=True):
        text = unspell(token).decode(errors="ignore") if expected.scheme == "bytes" else token.replace(SPACE, " ")
        if kind == NORMAL and text.isprintable():
            samples.append(normalize("NFC", f"a{text}{text}"))
    theirs, ours = expected.of_type(*ADDED_TYPES), found.of_type(*ADDED_TYPES)
    # The sentencepiece library takes special tokens for plain text.
    matched = set() if "sentencepiece" in (source.kind, converted.kind) else theirs.items() & ours.items()
    added = sorted({token for token, _ in matched} - expected.stripping)
    others = {*theirs, *ours} - {*added}
    # After a special token, SentencePiece's ports disagree among themselves on whether to add a space.
    in_context = [f"a {token} b{token}\n" for token in added] if expected.scheme == "bytes" else added
    return texts + [text for text in samples + in_context if not any(token in text for token in others)]


def encode_text(tokenizer: Tokenizer, text: str) -> list[int] | None:
    """The ids that the model is given for `text`, BOS included; None if it has no tokenizer that can be run."""
    tokenizer = describe(tokenizer.files, TokenIds(), None) if tokenizer.verbatim else tokenizer
    vocabulary = load(tokenizer).vocabulary
    if vocabulary is None or (lines := encode(tokenizer, vocabulary, text.splitlines(keepends=True))) is None:
        return None
    bos, _ = _frame(tokenizer, vocabulary)
    return [*([] if bos is None else [bos]), *(index for line in lines for index in line)]
