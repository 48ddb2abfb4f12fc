"""Hugging Face's tokenizer.json, and the older pair of vocab.json and merges.txt."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.errors import RefusalError
from ckptflow.tokenizer.description import TokenIds
from ckptflow.tokenizer.side_files import Id, SideFiles
from ckptflow.tokenizer.splitting import RULES, Step, byte_level, recognise
from ckptflow.tokenizer.text import damaged, read_json, read_text
from ckptflow.tokenizer.vocabulary import (
    ADDED_TYPES,
    BYTE,
    BYTE_PIECES,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
    by_id,
)

END_OF_TEXT = "<|endoftext|>"
_CLASS_RULES = {"GPT2Tokenizer": "gpt-2", "CodeGenTokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
_PREPEND_SPACE: Step = {"type": "Prepend", "prepend": SPACE}
_MARK_SPACES: Step = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


class _Added(msgspec.Struct):
    id: Id
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, Id] | list[tuple[str, float]]
    merges: list[msgspec.Raw] | None = None  # decoded one by one: all at once, pairs take thrice the memory
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class _Sequence(msgspec.Struct):
    normalizers: list[Step] = []
    pretokenizers: list[Step] = []
    processors: list[Step] = []


class _Slot(msgspec.Struct):
    id: str


class _Special(msgspec.Struct):
    ids: list[Id]


class _Template(msgspec.Struct):
    single: list[dict[str, _Slot]]
    special_tokens: dict[str, _Special]


def read(path: Path) -> Vocabulary:
    file = read_json(path, _File)
    model = file.model
    ids = model.vocab if isinstance(model.vocab, dict) else {token: i for i, (token, _) in enumerate(model.vocab)}
    vocabulary = by_id(path, "other", ids)
    for added in file.added_tokens:
        vocabulary.add(added.id, added.content, CONTROL if added.special else USER_DEFINED, path)
    vocabulary.stripping = frozenset(a.content for a in file.added_tokens if a.lstrip or a.rstrip or a.single_word)
    try:
        _read_framing(vocabulary, _steps(file.post_processor))
        _read_model(vocabulary, model, _steps(file.normalizer), _steps(file.pre_tokenizer))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(path, error) from error
    if vocabulary.scheme != "other":
        _check_merges(path, vocabulary.all_merges(), ids)
    return vocabulary


def _check_merges(path: Path, merges: Iterable[str], tokens: Container[str]) -> None:
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in tokens or right not in tokens or left + right not in tokens:
            raise damaged(path, f"the merge {merge[:40]!r} does not join two tokens into a third")


def _drain(items: list[msgspec.Raw]) -> Iterator[msgspec.Raw]:
    """Each item in turn, freed as it is taken."""
    items.reverse()
    return (items.pop() for _ in range(len(items)))


def _steps(step: Step | None) -> list[Step]:
    if step is None or step.get("type") != "Sequence":
        return [step] if step else []
    sequence = msgspec.convert(step, _Sequence)
    return [
        inner for part in sequence.normalizers + sequence.pretokenizers + sequence.processors for inner in _steps(part)
    ]


def _read_framing(vocabulary: Vocabulary, processors: list[Step]) -> None:
    """Find the tokens that are put before and after every text."""
    frame: list[int | None] = [None]  # None stands for the text
    for step in processors:
        if step.get("type") == "TemplateProcessing":
            template = msgspec.convert(step, _Template)
            specials = {name: special.ids for name, special in template.special_tokens.items()}
            frame = [i for item in template.single for slot in item.values() for i in specials.get(slot.id, frame)]
        elif step.get("type") != "ByteLevel":
            vocabulary.obstacle = f"it has a post-processor of type {step.get('type')}"
    if frame.count(None) != 1 or None not in frame[:2] or None not in frame[-2:]:
        vocabulary.obstacle = "it puts several tokens before or after each text"
        return
    bos, eos = frame[0], frame[-1]
    vocabulary.add_bos, vocabulary.add_eos = bos is not None, eos is not None
    vocabulary.ids = TokenIds(bos, () if eos is None else (eos,))


def _read_model(vocabulary: Vocabulary, model: _Model, normalizers: list[Step], splitters: list[Step]) -> None:
    if model.merges is None or not isinstance(model.vocab, dict):
        vocabulary.obstacle = "it is a unigram model" if isinstance(model.vocab, list) else "it is not a BPE model"
        return
    merges = map(msgspec.json.Decoder(str | tuple[str, str]).decode, _drain(model.merges))
    vocabulary.merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        vocabulary.obstacle = "its BPE model has dropout or marks on subwords"
    elif any(step.get("type") == "ByteLevel" for step in splitters):
        vocabulary.scheme = "bytes"
        vocabulary.rule = recognise(splitters, normalizers, model.ignore_merges)
    elif not model.ignore_merges and _read_spaces(vocabulary, normalizers, splitters):
        vocabulary.scheme = "pieces"
        for piece in model.vocab.keys() & BYTE_PIECES if model.byte_fallback else ():
            vocabulary.types[model.vocab[piece]] = BYTE
        if model.unk_token in model.vocab:
            vocabulary.types[model.vocab[model.unk_token]] = UNKNOWN
    else:
        vocabulary.obstacle = "it splits text neither as byte-level BPE nor as SentencePiece does"


def _read_spaces(vocabulary: Vocabulary, normalizers: list[Step], splitters: list[Step]) -> bool:
    """Whether spaces are marked as SentencePiece marks them; tokenizer.json has two ways to say so."""
    if not splitters:
        vocabulary.space_prefix = _PREPEND_SPACE in normalizers
        return normalizers in ([_PREPEND_SPACE, _MARK_SPACES], [_MARK_SPACES])
    step, *others = splitters
    if normalizers or others or (step.get("type"), step.get("replacement")) != ("Metaspace", SPACE):
        return False
    vocabulary.space_prefix = step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    vocabulary.absorbs_space = vocabulary.space_prefix
    # Splitting at spaces changes nothing unless a token spans one.
    return not step.get("split", True) or not any(SPACE in token[1:] for token in vocabulary.of_type(NORMAL))


def read_pair(vocab: Path, merges: Path, side: SideFiles) -> Vocabulary:
    """Here the class named in tokenizer_config.json decides how text is split."""
    ids = read_json(vocab, dict[str, Id])
    vocabulary = by_id(vocab, "bytes", ids)
    vocabulary.merges = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    _check_merges(merges, vocabulary.merges, ids)
    if not side.config.add_prefix_space:
        vocabulary.rule = _CLASS_RULES.get((side.config.tokenizer_class or "GPT2Tokenizer").removesuffix("Fast"))
    for token in ids.keys() & {END_OF_TEXT, *side.special}:
        vocabulary.types[ids[token]] = CONTROL
    return vocabulary


def write(vocabulary: Vocabulary, ids: TokenIds) -> bytes:
    if vocabulary.obstacle or (vocabulary.scheme == "bytes" and vocabulary.rule not in RULES):
        cause = vocabulary.obstacle or f"its rule for splitting text ({vocabulary.rule or 'unnamed'}) is unknown"
        raise RefusalError(
            f"{vocabulary.path}: cannot build a tokenizer.json with the same ids, as {cause}; "
            "set `tokenizer` to a folder or repository that has one"
        )
    document = {
        "version": "1.0",
        "added_tokens": [
            _Added(index, token, special=vocabulary.types[index] != USER_DEFINED)
            for token, index in vocabulary.of_type(*ADDED_TYPES).items()
        ],
        "post_processor": _framing(vocabulary, ids),
    }
    pipeline = _byte_pipeline(vocabulary) if vocabulary.scheme == "bytes" else _piece_pipeline(vocabulary)
    return msgspec.json.encode(document | pipeline)


def _framing(vocabulary: Vocabulary, ids: TokenIds) -> Step:
    def special(wanted: bool, index: int | None) -> dict[str, int | None]:
        token = vocabulary.name(index)
        return {token: index} if wanted and token is not None else {}

    before, after = special(vocabulary.add_bos, ids.bos), special(vocabulary.add_eos, ids.eos)

    def framed(text: str, type_id: int) -> list[Step]:
        slots = [*(("SpecialToken", t) for t in before), ("Sequence", text), *(("SpecialToken", t) for t in after)]
        return [{kind: {"id": name, "type_id": type_id}} for kind, name in slots]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {t: {"id": t, "ids": [index], "tokens": [t]} for t, index in (before | after).items()},
    }


def _bpe(vocabulary: Vocabulary, **options: Any) -> Step:
    # Added tokens are listed here too: the library would otherwise renumber those that follow a gap.
    ids = {token: index for index, token in enumerate(vocabulary.tokens)}
    return {"type": "BPE", **options, "vocab": ids, "merges": list(vocabulary.all_merges())}


def _byte_pipeline(vocabulary: Vocabulary) -> Step:
    rule = RULES[vocabulary.rule or ""]
    return {
        "normalizer": rule.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rule.steps},
        "decoder": byte_level(use_regex=True),
        "model": _bpe(vocabulary, ignore_merges=rule.whole_words),
    }


def _piece_pipeline(vocabulary: Vocabulary) -> Step:
    prefix, fallback, unknown = vocabulary.space_prefix, vocabulary.byte_fallback, vocabulary.unknown
    if vocabulary.unigram:
        scored = list(zip(vocabulary.tokens, vocabulary.all_scores(), strict=True))
        model = {"type": "Unigram", "unk_id": unknown, "byte_fallback": fallback, "vocab": scored}
    else:
        model = _bpe(vocabulary, unk_token=vocabulary.name(unknown), fuse_unk=True, byte_fallback=fallback)
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(prefix), "stop": 0},
    ]
    normalizers = [*vocabulary.normalizers, *([_PREPEND_SPACE] if prefix else []), _MARK_SPACES]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }
