"""Builds a tokenizer.json from another kind of vocabulary, or amends the source's."""

from typing import Any

import msgspec

from ckptflow.errors import RefusalError
from ckptflow.tokenizer import spaces
from ckptflow.tokenizer.description import TokenIds
from ckptflow.tokenizer.splitting import NFC, RULES, Step, byte_level
from ckptflow.tokenizer.text import read_json
from ckptflow.tokenizer.vocabulary import ADDED_TYPES, BYTE, STRIP_FLAGS, USER_DEFINED, Vocabulary


def write(vocabulary: Vocabulary, ids: TokenIds) -> bytes:
    if vocabulary.obstacle or (vocabulary.scheme == "bytes" and vocabulary.rule not in RULES):
        cause = vocabulary.obstacle or f"its rule for splitting text ({vocabulary.rule or 'unnamed'}) is unknown"
        raise RefusalError(
            f"{vocabulary.path}: cannot build a tokenizer.json with the same ids, as {cause}; "
            "set `tokenizer` to a folder or repository that has one"
            + ("" if vocabulary.obstacle or vocabulary.rule else ", or name the rule with the override `pre_tokenizer`")
        )
    document = {
        "version": "1.0",
        "added_tokens": [_added(vocabulary, index) for index in vocabulary.of_type(*ADDED_TYPES).values()],
        "post_processor": _framing(vocabulary, ids),
    }
    pipeline = _byte_pipeline(vocabulary) if vocabulary.scheme == "bytes" else _piece_pipeline(vocabulary)
    return msgspec.json.encode(document | pipeline)


def amend(vocabulary: Vocabulary) -> bytes | None:
    """The source's tokenizer.json for a program that reads it alone; None if it serves as it is.

    transformers adds what tokenizer_config.json says, and switches off the truncation and padding of the last call
    before saving. Other programs do neither.
    """
    sections = read_json(vocabulary.path, dict[str, msgspec.Raw])
    changes = {key: None for key in ("truncation", "padding") if bytes(sections.get(key, b"null")) != b"null"}
    listed = {token["id"]: token for token in msgspec.json.decode(sections.get("added_tokens", b"[]"))}
    added = {index: _added(vocabulary, index) for index in vocabulary.of_type(*ADDED_TYPES).values()}
    missing = {
        index: token
        for index, token in added.items()
        if index not in listed or any(token[key] and not listed[index].get(key) for key in ("special", *STRIP_FLAGS))
    }
    tokens = {"added_tokens": [token for _, token in sorted((listed | missing).items())]} if missing else {}
    amendments = changes | tokens | vocabulary.amendments
    return msgspec.json.encode(sections | amendments) if amendments else None


def _added(vocabulary: Vocabulary, index: int) -> dict[str, Any]:
    token = vocabulary.tokens[index]
    return {
        "id": index,
        "content": token,
        "special": vocabulary.types[index] != USER_DEFINED,
        # The library normalises such a token itself, so a prefix would be added to it too.
        "normalized": token in vocabulary.spaced and not vocabulary.space_prefix,
    } | {flag: flag in vocabulary.stripping.get(token, ()) for flag in STRIP_FLAGS}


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
        "normalizer": NFC if vocabulary.nfc else None,
        "pre_tokenizer": rule.pre_tokenizer(vocabulary.space_prefix),
        "decoder": byte_level(use_regex=True),
        "model": _bpe(vocabulary, ignore_merges=vocabulary.whole_words),
    }


def _piece_pipeline(vocabulary: Vocabulary) -> Step:
    prefix, fallback, unknown = vocabulary.space_prefix, BYTE in vocabulary.types, vocabulary.unknown
    if vocabulary.unigram:
        scored = list(zip(vocabulary.tokens, vocabulary.all_scores(), strict=True))
        model = {"type": "Unigram", "unk_id": unknown, "byte_fallback": fallback, "vocab": scored}
    else:
        model = _bpe(vocabulary, unk_token=vocabulary.name(unknown), fuse_unk=True, byte_fallback=fallback)
    return spaces.pipeline(prefix, vocabulary.normalizers) | {"model": model}
