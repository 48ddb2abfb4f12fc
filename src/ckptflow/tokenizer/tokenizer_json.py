"""Hugging Face's tokenizer.json, and the older pair of vocab.json and merges.txt."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import msgspec

from ckptflow.tokenizer import spaces
from ckptflow.tokenizer.description import TokenIds
from ckptflow.tokenizer.side_files import Id, SideFiles, Token
from ckptflow.tokenizer.splitting import NFC, RULES, TEKKEN_PATTERN, Step, recognise
from ckptflow.tokenizer.text import damaged, read_json, read_text
from ckptflow.tokenizer.vocabulary import (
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
CLASS_RULES = {
    "GPT2Tokenizer": "gpt-2",
    "CodeGenTokenizer": "gpt-2",
    "GPTNeoXTokenizer": "olmo",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen35",
}


class _Added(Token, kw_only=True):
    id: Id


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


def read(path: Path, side: SideFiles) -> Vocabulary:
    file = read_json(path, _File)
    model = file.model
    ids = model.vocab if isinstance(model.vocab, dict) else {token: i for i, (token, _) in enumerate(model.vocab)}
    vocabulary = by_id(path, "other", ids)
    for added in file.added_tokens:
        index = ids.get(added.content, min(added.id, len(vocabulary.tokens)))  # the library leaves no gaps
        vocabulary.add(index, added.content, CONTROL if added.special else USER_DEFINED, path)
    vocabulary.stripping = {added.content: added.strips for added in file.added_tokens if added.strips}
    try:
        _read_framing(vocabulary, _steps(file.post_processor))
        _read_model(vocabulary, file, side)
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
    if frame.count(None) != 1 or None not in frame[-2:]:
        vocabulary.obstacle = "it repeats each text, or puts several tokens after it"
        return
    before, eos = tuple(index for index in frame[: frame.index(None)] if index is not None), frame[-1]
    vocabulary.add_bos, vocabulary.add_eos = len(before) == 1, eos is not None
    vocabulary.long_prefix = before if len(before) > 1 else ()
    vocabulary.ids = TokenIds(before[0] if vocabulary.add_bos else None, () if eos is None else (eos,))


def _read_model(vocabulary: Vocabulary, file: _File, side: SideFiles) -> None:
    model, normalizers, splitters = file.model, _steps(file.normalizer), _steps(file.pre_tokenizer)
    if model.merges is None or not isinstance(model.vocab, dict):
        vocabulary.obstacle = "it is a unigram model" if isinstance(model.vocab, list) else "it is not a BPE model"
        return
    merges = map(msgspec.json.Decoder(str | tuple[str, str]).decode, _drain(model.merges))
    vocabulary.merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        vocabulary.obstacle = "its BPE model has dropout or marks on subwords"
    elif any(step.get("type") == "ByteLevel" for step in splitters):
        vocabulary.scheme, vocabulary.whole_words = "bytes", model.ignore_merges
        _read_byte_level(vocabulary, normalizers, splitters, side)
    elif marking := spaces.recognise(normalizers, splitters, model.vocab, model.ignore_merges):
        vocabulary.scheme = "pieces"
        _read_pieces(vocabulary, file, model.vocab, marking)
        if side.config.add_prefix_space not in (None, marking.prefix):
            vocabulary.amendments = spaces.pipeline(not marking.prefix)
    else:
        vocabulary.obstacle = "it splits text neither as byte-level BPE nor as SentencePiece does"


def _read_byte_level(vocabulary: Vocabulary, normalizers: list[Step], stated: list[Step], side: SideFiles) -> None:
    config = side.config
    flag = {} if config.add_prefix_space is None else {"add_prefix_space": config.add_prefix_space}
    steps = [step | flag if step.get("type") == "ByteLevel" else step for step in stated]
    if config.fix_mistral_regex and steps[0].get("type") == "Split":
        steps[0] = steps[0] | {"pattern": {"Regex": TEKKEN_PATTERN}}
    if steps != stated:
        vocabulary.amendments = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    vocabulary.space_prefix = any(step.get("add_prefix_space") for step in steps)
    vocabulary.nfc = normalizers == [NFC]
    if vocabulary.nfc or not normalizers:
        vocabulary.rule = recognise(steps, vocabulary.whole_words, vocabulary.nfc)


def _read_pieces(vocabulary: Vocabulary, file: _File, ids: dict[str, int], marking: spaces.Marking) -> None:
    added, types = file.added_tokens, vocabulary.types
    vocabulary.space_prefix = marking.prefix
    vocabulary.irregular_prefix = marking.irregular or (marking.prefix and any(token.normalized for token in added))
    for piece in ids.keys() & BYTE_PIECES if file.model.byte_fallback else ():
        types[ids[piece]] = BYTE
    if file.model.unk_token in ids:
        vocabulary.unknown = ids[file.model.unk_token]
        types[vocabulary.unknown] = UNKNOWN
    for piece in marking.whole_pieces:
        types[ids[piece]] = USER_DEFINED if types[ids[piece]] == NORMAL else types[ids[piece]]
    matched = {*marking.whole_pieces, *(token.content for token in added if token.normalized and not token.special)}
    vocabulary.spaced = {token for token in matched if SPACE in token}
    # Gemma lists its runs of spaces as added tokens that match no space. It is the merges that make them.
    if idle := {token.content for token in added if SPACE in token.content and not token.special} - matched:
        for token in idle.intersection(merge.replace(" ", "") for merge in vocabulary.all_merges()) & ids.keys():
            types[ids[token]] = NORMAL


def read_pair(vocab: Path, merges: Path, side: SideFiles) -> Vocabulary:
    """Here the class named in tokenizer_config.json decides how text is split."""
    ids = read_json(vocab, dict[str, Id])
    vocabulary = by_id(vocab, "bytes", ids)
    vocabulary.merges = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    _check_merges(merges, vocabulary.merges, ids)
    vocabulary.rule = CLASS_RULES.get((side.config.tokenizer_class or "GPT2Tokenizer").removesuffix("Fast"))
    vocabulary.nfc = vocabulary.rule is not None and RULES[vocabulary.rule].nfc
    if END_OF_TEXT in ids:
        vocabulary.types[ids[END_OF_TEXT]] = CONTROL
    return vocabulary
