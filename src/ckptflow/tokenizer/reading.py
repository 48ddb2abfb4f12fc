"""Choose the file that defines a tokenizer, and lay over it what the other files say."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.errors import InputError
from ckptflow.tokenizer import gguf_keys, sentencepiece_model, side_files, tiktoken_model, tokenizer_json
from ckptflow.tokenizer.description import (
    GENERATION,
    JSON,
    MERGES,
    MODEL,
    VOCAB,
    VOCABULARIES,
    Kind,
    TokenIds,
    Tokenizer,
    merge_ids,
)
from ckptflow.tokenizer.side_files import SideFiles
from ckptflow.tokenizer.text import read_json
from ckptflow.tokenizer.vocabulary import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary


class Contents(NamedTuple):
    """Shared between callers: never change it."""

    kind: Kind | None
    vocabulary: Vocabulary | None
    templates: dict[str, str]
    named: TokenIds  # by name, in the tokenizer's config; chat templates refer to these
    generation: TokenIds

    def ids(self, stated: TokenIds, rows: int | None = None) -> TokenIds:
        own = self.vocabulary.ids if self.vocabulary else TokenIds()
        if self.kind == "tokenizer.json":  # its own are those that it puts around every text
            main = own, self.named
        else:
            main = self.named, own if self.kind == "gguf" else TokenIds(own.bos)
        return merge_ids(*main, self.generation, stated, own, rows=rows)


def describe(
    files: Mapping[str, str], ids: TokenIds, rows: int | None, gguf: str | None = None, *, scaled_rope: bool = False
) -> Tokenizer:
    """Check a model's tokenizer files and sum them up.

    `ids` are those of the model's config. The tokenizer embedded in `gguf` serves if `files` has no vocabulary.
    `scaled_rope` tells LLaMA 3.1 and later from LLaMA 3, which names the special tokens of tiktoken differently.
    """
    files = _without_placeholders(files)
    if files.keys() & {*VOCABULARIES, MERGES}:
        gguf = None
    contents = load(Tokenizer(files=files, gguf=gguf, scaled_rope=scaled_rope))
    size = len(contents.vocabulary.tokens) if contents.vocabulary else 0
    if contents.vocabulary and rows is not None and size > rows:
        raise InputError(
            f"{contents.vocabulary.path}: the tokenizer has {size:,} tokens, added ones included, but the embedding "
            f"has only {rows:,} rows; resize the embedding, or set `tokenizer` to the one this model was trained with"
        )
    merged, stated = contents.ids(ids, rows), merge_ids(ids, rows=rows)
    if GENERATION in files:
        obeyed = merge_ids(contents.generation, rows=rows)
    else:
        obeyed = stated if ids != TokenIds() and gguf is None else merged
    return Tokenizer(contents.kind, size, merged, stated, obeyed.stops, files, gguf, scaled_rope)


def describe_verbatim(files: Mapping[str, str]) -> Tokenizer:
    """For an unknown architecture, whose tokenizer class may give the usual files another meaning."""
    files = _without_placeholders(files)
    for name in files.keys() & {JSON, VOCAB}:
        read_json(Path(files[name]), msgspec.Raw)  # a download that was cut short
    return Tokenizer(files=files, verbatim=True)


def _without_placeholders(files: Mapping[str, str]) -> dict[str, str]:
    for path in files.values():
        refuse_placeholder(Path(path))
    return dict(sorted(files.items()))


def load(tokenizer: Tokenizer) -> Contents:
    files = tuple((name, Path(path)) for name, path in tokenizer.files.items())
    if tokenizer.gguf is not None:
        return _read(dict(files), Path(tokenizer.gguf), tokenizer.scaled_rope)
    digests = tuple(xxhash.xxh3_128_digest(path.read_bytes()) for _, path in files)
    return _read_once(files, digests, tokenizer.scaled_rope)


@lru_cache(maxsize=1)
def _read_once(files: tuple[tuple[str, Path], ...], _digests: tuple[bytes, ...], scaled_rope: bool) -> Contents:
    return _read(dict(files), None, scaled_rope)


def _read(paths: dict[str, Path], gguf: Path | None, scaled_rope: bool) -> Contents:
    side = side_files.read(paths)
    kind, vocabulary = _read_vocabulary(paths, gguf, side, scaled_rope)
    templates = side.templates or (gguf_keys.read_templates(gguf) if gguf else {})
    if vocabulary is None:
        return Contents(None, None, templates, TokenIds(), side.generation)
    _add_tokens(vocabulary, side)
    if kind != "tokenizer.json":  # which transformers obeys whatever the config says
        config = side.config
        vocabulary.add_bos = vocabulary.add_bos if config.add_bos_token is None else config.add_bos_token
        vocabulary.add_eos = vocabulary.add_eos if config.add_eos_token is None else config.add_eos_token
    # GPT-2's files name no token, and leave it to the defaults of its class.
    default = tokenizer_json.END_OF_TEXT if vocabulary.rule == "gpt-2" and gguf is None and not side.named else None
    bos, eos = (vocabulary.find(side.named.get(role, default)) for role in ("bos", "eos"))
    named = TokenIds(bos, () if eos is None else (eos,), vocabulary.find(side.named.get("pad")))
    return Contents(kind, vocabulary, templates, named, side.generation)


def _read_vocabulary(
    paths: dict[str, Path], gguf: Path | None, side: SideFiles, scaled_rope: bool
) -> tuple[Kind | None, Vocabulary | None]:
    if JSON in paths:
        return "tokenizer.json", tokenizer_json.read(paths[JSON])
    if MODEL in paths and sentencepiece_model.detect(paths[MODEL]):
        return "sentencepiece", sentencepiece_model.read(paths[MODEL])
    if MODEL in paths:
        return "tiktoken", tiktoken_model.read(paths[MODEL], scaled_rope)
    if VOCAB in paths and MERGES in paths:
        return "vocab+merges", tokenizer_json.read_pair(paths[VOCAB], paths[MERGES], side)
    if half := paths.get(VOCAB) or paths.get(MERGES):
        raise InputError(f"{half}: a tokenizer needs both {VOCAB} and {MERGES}; add the other, or set `tokenizer`")
    return ("gguf", gguf_keys.read(gguf)) if gguf else (None, None)


def _add_tokens(vocabulary: Vocabulary, side: SideFiles) -> None:
    for index, (token, path) in sorted(side.added.items()):
        is_new = index >= len(vocabulary.tokens) or vocabulary.types[index] == UNUSED
        if is_new or (vocabulary.types[index] != NORMAL and vocabulary.tokens[index] != token):
            vocabulary.add(index, token, CONTROL if token in side.special else USER_DEFINED, path)
    # transformers 5 leaves the unknown token out of the tokenizer.json that it saves.
    unnamed = vocabulary.scheme == "pieces" and vocabulary.unknown is None
    if unnamed and (unknown := vocabulary.find(side.named.get("unk"))) is not None:
        vocabulary.types[unknown] = UNKNOWN
