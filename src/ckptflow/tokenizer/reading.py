"""Choose the file that defines a tokenizer, and lay over it what the other files say."""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.errors import InputError
from ckptflow.tokenizer import gguf_keys, sentencepiece_model, side_files, tekken, tiktoken_model, tokenizer_json
from ckptflow.tokenizer.description import (
    CONFIG,
    JSON,
    MERGES,
    MODEL,
    TEKKEN,
    VOCAB,
    Kind,
    TokenIds,
    Tokenizer,
    merge_ids,
)
from ckptflow.tokenizer.side_files import SideFiles, Token
from ckptflow.tokenizer.text import read_json
from ckptflow.tokenizer.vocabulary import ADDED_TYPES, BYTE, CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Vocabulary


class Contents(NamedTuple):
    """Shared between callers: never change it."""

    kind: Kind | None
    vocabulary: Vocabulary | None
    templates: dict[str, str]
    named: TokenIds  # by name, in the tokenizer's config; chat templates refer to these
    generation: TokenIds
    disagreements: list[str]  # between tokenizer.json and the flags of its config, which win

    def ids(self, stated: TokenIds, rows: int | None = None) -> TokenIds:
        own = self.vocabulary.ids if self.vocabulary else TokenIds()
        if self.kind == "tokenizer.json":  # its own are those that it puts around every text
            main = own, self.named
        else:
            main = self.named, own if self.kind == "gguf" else TokenIds(own.bos)
        return merge_ids(*main, self.generation, stated, own, rows=rows)


def describe(
    files: Mapping[str, str],
    ids: TokenIds,
    rows: int | None,
    gguf: str | None = None,
    *,
    scaled_rope: bool = False,
    processor: str | None = None,
) -> Tokenizer:
    """Check a model's tokenizer files and sum them up.

    `ids` are those of the model's config. The tokenizer embedded in `gguf` serves if `files` has no vocabulary.
    `scaled_rope` tells LLaMA 3.1 and later from LLaMA 3, which names the special tokens of tiktoken differently.
    """
    tokenizer = Tokenizer(files=_without_placeholders(files), gguf=gguf, processor=processor, scaled_rope=scaled_rope)
    contents = load(tokenizer)
    vocabulary = contents.vocabulary
    # Added tokens may lie past the embedding, as Gemma 3's image token does: only a text that has one fails.
    if vocabulary and rows is not None and {NORMAL, BYTE} & {*vocabulary.types[rows:]}:
        raise InputError(
            f"{vocabulary.path}: the tokenizer has {len(vocabulary.tokens):,} tokens, but the embedding has only "
            f"{rows:,} rows; resize the embedding, or set `tokenizer` to the one this model was trained with"
        )
    return msgspec.structs.replace(
        tokenizer,
        kind=contents.kind,
        size=len(vocabulary.tokens) if vocabulary else 0,
        ids=contents.ids(ids, rows),
        stated=merge_ids(ids, rows=rows),
    )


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
    processor, gguf = (Path(path) if path else None for path in (tokenizer.processor, tokenizer.embedded_in))
    if gguf:
        return _read(dict(files), processor, gguf, tokenizer.scaled_rope)
    paths = filter(None, [*dict(files).values(), processor])
    return _read_once(files, processor, tuple(map(_digest, paths)), tokenizer.scaled_rope)


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).digest()


def forget() -> None:
    """Free the tokenizer that `load` keeps, which takes 100 MiB for 262,000 tokens."""
    _read_once.cache_clear()


@lru_cache(maxsize=1)
def _read_once(
    files: tuple[tuple[str, Path], ...], processor: Path | None, _digests: tuple[bytes, ...], scaled_rope: bool
) -> Contents:
    return _read(dict(files), processor, None, scaled_rope)


def _read(paths: dict[str, Path], processor: Path | None, gguf: Path | None, scaled_rope: bool) -> Contents:
    side = side_files.read(paths, processor)
    kind, vocabulary = _read_vocabulary(paths, gguf, side, scaled_rope)
    templates = side.templates or (gguf_keys.read_templates(gguf) if gguf else {})
    if vocabulary is None:
        return Contents(None, None, templates, TokenIds(), side.generation, [])
    _add_tokens(vocabulary, side, renumbers=kind in ("tokenizer.json", "vocab+merges"))
    # GPT-2's files name no token, and leave it to the defaults of its class.
    default = tokenizer_json.END_OF_TEXT if vocabulary.rule == "gpt-2" and gguf is None and not side.named else None
    bos, eos = (vocabulary.find(side.named.get(role, default)) for role in ("bos", "eos"))
    named = TokenIds(bos, () if eos is None else (eos,), vocabulary.find(side.named.get("pad")))
    overruled = _follow_flags(vocabulary, side, named)
    disagreements = [f"{flag} in {CONFIG} disagrees with {JSON}" for flag in overruled if kind == "tokenizer.json"]
    return Contents(kind, vocabulary, templates, named, side.generation, disagreements)


def _follow_flags(vocabulary: Vocabulary, side: SideFiles, named: TokenIds) -> list[str]:
    """Lay the config's explicit flags over the vocabulary's file, and return those that changed it."""
    config, overruled = side.config, []
    has_bos, has_eos = (named.bos, vocabulary.ids.bos) != (None, None), bool(named.stops or vocabulary.ids.stops)
    if config.add_bos_token not in (None, vocabulary.add_bos) and has_bos and not vocabulary.long_prefix:
        vocabulary.add_bos = not vocabulary.add_bos
        overruled.append(f"add_bos_token: {vocabulary.add_bos}".lower())
    if config.add_eos_token not in (None, vocabulary.add_eos) and has_eos:
        vocabulary.add_eos = not vocabulary.add_eos
        overruled.append(f"add_eos_token: {vocabulary.add_eos}".lower())
    if config.add_prefix_space is not None:
        vocabulary.space_prefix = config.add_prefix_space
    if config.split_special_tokens:
        vocabulary.splits_special_tokens = True
    return overruled


def _read_vocabulary(
    paths: dict[str, Path], gguf: Path | None, side: SideFiles, scaled_rope: bool
) -> tuple[Kind | None, Vocabulary | None]:
    if JSON in paths:
        return "tokenizer.json", tokenizer_json.read(paths[JSON], side)
    if MODEL in paths and sentencepiece_model.detect(paths[MODEL]):
        return "sentencepiece", sentencepiece_model.read(paths[MODEL])
    if side.config.auto_map and not gguf and not paths.keys() >= {VOCAB, MERGES}:
        return None, None  # only its own code knows how it splits text, and which special tokens it has
    if MODEL in paths:
        return "tiktoken", tiktoken_model.read(paths[MODEL], scaled_rope)
    if TEKKEN in paths:
        return "tekken", tekken.read(paths[TEKKEN])
    if VOCAB in paths and MERGES in paths:
        return "vocab+merges", tokenizer_json.read_pair(paths[VOCAB], paths[MERGES], side)
    if half := paths.get(VOCAB) or paths.get(MERGES):
        raise InputError(f"{half}: a tokenizer needs both {VOCAB} and {MERGES}; add the other, or set `tokenizer`")
    return ("gguf", gguf_keys.read(gguf)) if gguf else (None, None)


def _add_tokens(vocabulary: Vocabulary, side: SideFiles, renumbers: bool) -> None:
    """Add the tokens that the side files list or name, as transformers does.

    Where it `renumbers`, a new token takes the next id, whichever the file states.
    """
    added = vocabulary.of_type(*ADDED_TYPES)
    wanted = {*side.special, *(token.content for token, _ in side.added.values())}
    known = {token: index for index, token in enumerate(vocabulary.tokens) if token in wanted}
    listed = [(index, token, path) for index, (token, path) in sorted(side.added.items(), key=lambda item: item[0])]
    named = [(None, Token(token, special=True), vocabulary.path) for token in side.special]
    for stated, token, path in [*listed, *named]:
        text = token.content
        if text in known:
            index = known[text]
        elif renumbers or stated is None:
            index = known[text] = len(vocabulary.tokens)
        elif stated >= len(vocabulary.tokens) or vocabulary.types[stated] != NORMAL:
            index = known[text] = stated
        else:
            continue
        if token.special:
            vocabulary.add(index, text, CONTROL, path)
        elif text not in added and not (SPACE in text and vocabulary.name(index) == text):  # the merges make that one
            vocabulary.add(index, text, USER_DEFINED, path)
        if token.strips:
            vocabulary.stripping[text] = token.strips
    # transformers 5 leaves the unknown token out of the tokenizer.json that it saves.
    if vocabulary.unknown is None and "unk" in side.named:
        vocabulary.unknown = known.get(side.named["unk"])
        if vocabulary.scheme == "pieces" and vocabulary.unknown is not None:
            vocabulary.types[vocabulary.unknown] = UNKNOWN
