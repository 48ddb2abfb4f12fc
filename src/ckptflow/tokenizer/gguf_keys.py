"""The tokenizer that a GGUF file embeds in its metadata, as llama.cpp reads it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from ckptflow.errors import InputError, RefusalError
from ckptflow.records.documents import as_type
from ckptflow.tokenizer.description import TokenIds, merge_ids
from ckptflow.tokenizer.side_files import DEFAULT_TEMPLATE
from ckptflow.tokenizer.splitting import SYNONYMS
from ckptflow.tokenizer.text import damaged
from ckptflow.tokenizer.vocabulary import BYTE, NORMAL, UNUSED, Vocabulary, filler

PREFIX = "tokenizer.ggml."
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_TEMPLATE = "tokenizer.chat_template"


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
    padding_token_id: int | None = None
    unknown_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_space_prefix: bool | None = None


def embedded(path: Path) -> dict[str, Any]:
    from ckptflow.containers.gguf import read_metadata

    return {key: value for key, value in read_metadata(path).items() if key.startswith("tokenizer.")}


def read(path: Path) -> Vocabulary | None:
    keys = as_type(embedded(path), _Keys, path)
    if keys.model in ("none", "no_vocab"):
        return None
    if keys.model not in ("gpt2", "llama"):
        raise InputError(f"{path}: cannot read its tokenizer of type {keys.model!r}; set `tokenizer` to another")
    pieces, count = keys.model == "llama", len(keys.tokens)
    types, scores = keys.token_type or [NORMAL] * count, keys.scores or [0.0] * count
    if not count or {len(types), len(scores)} != {count} or (keys.merges is None and not pieces):
        raise damaged(path, "its lists of tokens, types, scores and merges are missing or of unequal length")
    while count and types[count - 1] == UNUSED:  # the padding up to the embedding's rows
        count -= 1
    if pieces:
        keys.bos_token_id = 1 if keys.bos_token_id is None else keys.bos_token_id
        keys.eos_token_id = 2 if keys.eos_token_id is None else keys.eos_token_id
    stops = tuple(stop for key in STOP_KEYS if (stop := getattr(keys, key)) is not None)
    rule = None if pieces or keys.pre is None else SYNONYMS.get(keys.pre, keys.pre)
    return Vocabulary(
        path,
        "pieces" if pieces else "bytes",
        keys.tokens[:count],
        types[:count],
        merges=None if pieces else keys.merges,
        scores=scores[:count] if pieces else None,
        ids=merge_ids(TokenIds(keys.bos_token_id, stops, keys.padding_token_id)),
        add_bos=pieces or rule in ("llama-bpe", "tekken") if keys.add_bos_token is None else keys.add_bos_token,
        add_eos=bool(keys.add_eos_token),
        rule=rule,
        space_prefix=keys.add_space_prefix is not False,
    )


def read_templates(path: Path) -> dict[str, str]:
    return {
        key.removeprefix(_TEMPLATE)[1:] or DEFAULT_TEMPLATE: as_type(template, str, f"{path}: {key}")
        for key, template in embedded(path).items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }


def write_vocabulary(vocabulary: Vocabulary, rule: str | None) -> dict[str, Any]:
    if obstacle := _obstacle(vocabulary):
        raise RefusalError(
            f"{vocabulary.path}: llama.cpp would give other token ids, as {obstacle}; "
            "convert to another format, or set `tokenizer` to another"
        )
    keys = _Keys(
        tokens=vocabulary.tokens,
        token_type=vocabulary.types,
        unknown_token_id=vocabulary.unknown,
        add_bos_token=vocabulary.add_bos,
        add_eos_token=vocabulary.add_eos,
    )
    if vocabulary.scheme == "pieces":
        keys.model, keys.scores, keys.add_space_prefix = "llama", vocabulary.all_scores(), vocabulary.space_prefix
    elif rule is None:
        raise RefusalError(
            f"{vocabulary.path}: its rule for splitting text is none that ckptflow recognises, and a wrong one gives "
            "wrong token ids; state llama.cpp's name for it with the override `pre_tokenizer`"
        )
    else:
        keys.model, keys.pre, keys.merges = "gpt2", rule, list(vocabulary.all_merges())
    return dict(msgspec.to_builtins(keys))


def _obstacle(vocabulary: Vocabulary) -> str | None:
    pieces = vocabulary.scheme == "pieces"
    causes = {
        "it is a unigram model": vocabulary.unigram,
        "it normalises text or removes spaces": bool(vocabulary.normalizers),
        "it has no byte pieces for unknown characters": pieces and not vocabulary.byte_fallback,
        "it has no merges": not pieces and not any(vocabulary.all_merges()),
        "two of its ids have the same token": len(set(vocabulary.tokens)) < len(vocabulary.tokens),
    }
    return vocabulary.obstacle or next((cause for cause, holds in causes.items() if holds), None)


def write_ids(vocabulary: Vocabulary, ids: TokenIds) -> dict[str, int]:
    eos = ids.stops[:1]
    others = sorted(ids.stops[1 : len(STOP_KEYS)], key=lambda stop: vocabulary.name(stop) == "<|eom_id|>")
    values = dict(zip(STOP_KEYS, [*eos, *others], strict=False))
    # Without a bos, llama.cpp would start an empty prompt with an ordinary token.
    optional = {"bos_token_id": ids.eos if ids.bos is None else ids.bos, "padding_token_id": ids.pad}
    return {PREFIX + key: index for key, index in (values | optional).items() if index is not None}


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
