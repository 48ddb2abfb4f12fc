"""The tokenizer that a GGUF file embeds in its metadata, as llama.cpp reads it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ckptflow.errors import InputError
from ckptflow.records.documents import as_type
from ckptflow.tokenizer import llama_cpp
from ckptflow.tokenizer.description import TokenIds, merge_ids
from ckptflow.tokenizer.side_files import DEFAULT_TEMPLATE
from ckptflow.tokenizer.splitting import RULES
from ckptflow.tokenizer.text import damaged
from ckptflow.tokenizer.vocabulary import (
    ADDED_TYPES,
    BYTE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
    filler,
)

PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_FILLER = re.compile(r"\[PAD\d+\]")

# llama.cpp's algorithms: byte-level merges, SentencePiece's scores, and merges of SentencePiece's pieces.
Algorithm = Literal["gpt2", "llama", "gemma4"]


class _Keys(msgspec.Struct, omit_defaults=True, rename=lambda name: PREFIX + name):
    model: str = "none"
    pre: str | None = None
    tokens: list[str] = []
    token_type: list[Annotated[int, msgspec.Meta(ge=NORMAL, le=BYTE)]] | None = None
    merges: list[str] | None = None
    scores: list[float] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    padding_token_id: int | None = None
    unknown_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_space_prefix: bool | None = None


def _metadata(path: Path) -> dict[str, Any]:
    from ckptflow.containers.gguf import read_metadata

    return read_metadata(path)


def embedded(path: Path) -> dict[str, Any]:
    return {key: value for key, value in _metadata(path).items() if key.startswith("tokenizer.")}


def read(path: Path) -> Vocabulary | None:
    keys = as_type(embedded(path), _Keys, path)
    if keys.model in ("none", "no_vocab"):
        return None
    if keys.model not in ("gpt2", "llama", "gemma4"):
        raise InputError(f"{path}: cannot read its tokenizer of type {keys.model!r}; set `tokenizer` to another")
    is_scored, count = keys.model == "llama", len(keys.tokens)
    types, scores = keys.token_type or [NORMAL] * count, keys.scores or [0.0] * count
    if not count or {len(types), len(scores)} != {count} or (keys.merges is None and not is_scored):
        raise damaged(path, "its lists of tokens, types, scores and merges are missing or of unequal length")
    if is_scored:
        keys.bos_token_id = 1 if keys.bos_token_id is None else keys.bos_token_id
        keys.eos_token_id = 2 if keys.eos_token_id is None else keys.eos_token_id
    if keys.unknown_token_id is None and keys.model != "gpt2" and UNKNOWN in types:
        keys.unknown_token_id = types.index(UNKNOWN)
    types = [
        kind if kind == NORMAL else _true_type(keys, index, token, kind)
        for index, (token, kind) in enumerate(zip(keys.tokens, types, strict=True))
    ]
    while count and types[count - 1] == UNUSED:  # the padding up to the embedding's rows
        count -= 1
    rule = RULES.get(keys.pre or "") if keys.model == "gpt2" else None
    adds_bos = is_scored or bool(rule and rule.whole_words) if keys.add_bos_token is None else keys.add_bos_token
    vocabulary = Vocabulary(
        path,
        "bytes" if keys.model == "gpt2" else "pieces",
        keys.tokens[:count],
        types[:count],
        merges=None if is_scored else keys.merges,
        scores=scores[:count] if is_scored else None,
        add_bos=adds_bos or keys.model == "gemma4",
        add_eos=bool(keys.add_eos_token),
        unknown=keys.unknown_token_id if keys.unknown_token_id in range(count) else None,
        rule=keys.pre if keys.model == "gpt2" else None,
        whole_words=bool(rule and rule.whole_words),
        nfc=bool(rule and rule.nfc),
        space_prefix=is_scored and keys.add_space_prefix is not False,
    )
    added = vocabulary.of_type(*ADDED_TYPES)
    if llama_cpp.strips_after_added_tokens(_metadata(path).get("general.name")):
        vocabulary.stripping = {token: {"rstrip"} for token in added if token not in llama_cpp.NEVER_STRIPPING}
    # Where `</s>` is no control token it is HTML, and llama.cpp's stop at it is an accident.
    named = {token: index for token, index in added.items() if token != "</s>" or types[index] == CONTROL}
    stated = {key: index for key in llama_cpp.STOP_KEYS if (index := getattr(keys, key)) is not None}
    stops = tuple(llama_cpp.stops(named, stated))
    vocabulary.ids = merge_ids(TokenIds(keys.bos_token_id, stops, keys.padding_token_id))
    return vocabulary


def _true_type(keys: _Keys, index: int, token: str, stated: int) -> int:
    """Converters have typed the padding as unknown or as user-defined, and special tokens as either."""
    if index == keys.unknown_token_id and keys.model != "gpt2":
        return UNKNOWN
    if _FILLER.fullmatch(token):
        return UNUSED
    return CONTROL if stated == UNKNOWN or token in llama_cpp.SHOWN else stated


def read_templates(path: Path) -> dict[str, str]:
    return {
        key.removeprefix(_TEMPLATE)[1:] or DEFAULT_TEMPLATE: as_type(template, str, f"{path}: {key}")
        for key, template in embedded(path).items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }


def write_vocabulary(vocabulary: Vocabulary, algorithm: Algorithm, rule: str | None) -> dict[str, Any]:
    tokens, types = list(vocabulary.tokens), list(vocabulary.types)
    for token, index in vocabulary.of_type(CONTROL, USER_DEFINED).items():
        if token in llama_cpp.SHOWN:
            types[index] = USER_DEFINED
        elif token in vocabulary.spaced and types[index] == USER_DEFINED:  # llama.cpp matches these in the raw text
            tokens[index] = token.replace(SPACE, " ")
    keys = _Keys(
        model=algorithm,
        pre=rule,
        tokens=tokens,
        token_type=types,
        merges=None if algorithm == "llama" else list(vocabulary.all_merges()),
        scores=None if algorithm == "gpt2" else vocabulary.all_scores(),
        unknown_token_id=vocabulary.unknown,
        add_bos_token=vocabulary.add_bos,
        add_eos_token=vocabulary.add_eos,
        add_space_prefix=None if algorithm == "gpt2" else vocabulary.space_prefix,
    )
    return dict(msgspec.to_builtins(keys))


def write_templates(templates: dict[str, str]) -> dict[str, Any]:
    named = sorted(templates.keys() - {DEFAULT_TEMPLATE})
    keys = {f"{_TEMPLATE}.{name}" if name in named else _TEMPLATE: text for name, text in sorted(templates.items())}
    return keys | ({f"{_TEMPLATE}s": named} if named else {})


def padded(metadata: dict[str, Any], rows: int) -> dict[str, Any]:
    """llama.cpp wants exactly one token for each row of the embedding."""
    missing = range(len(metadata[PREFIX + "tokens"]), rows)
    padding: dict[str, list[Any]] = {
        PREFIX + "tokens": [filler(index) for index in missing],
        PREFIX + "token_type": [UNUSED] * len(missing),
        PREFIX + "scores": [0.0] * len(missing),
    }
    return metadata | {key: metadata[key][:rows] + more for key, more in padding.items() if key in metadata}
