"""What the small files beside a vocabulary say: named and added tokens, chat templates, stop ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from ckptflow.records.documents import as_type, read_mapping
from ckptflow.tokenizer.description import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION,
    NAMED_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TokenIds,
)
from ckptflow.tokenizer.text import read_text

T = TypeVar("T")
Id = Annotated[int, msgspec.Meta(ge=0)]

DEFAULT_TEMPLATE = "default"


class Token(msgspec.Struct):
    content: str
    special: bool = False


class _Template(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    tokenizer_class: str | None = None
    bos_token: str | Token | None = None
    eos_token: str | Token | None = None
    pad_token: str | Token | None = None
    unk_token: str | Token | None = None
    additional_special_tokens: list[str | Token] | None = None
    added_tokens_decoder: dict[Id, Token] = {}
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | list[_Template] | None = None


class _Generation(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class SideFiles(NamedTuple):
    config: _Config
    named: dict[str, str]  # bos, eos, pad, unk -> token
    special: set[str]
    added: dict[int, tuple[str, Path]]  # each token with the file that adds it
    templates: dict[str, str]
    generation: TokenIds


def read(paths: Mapping[str, Path]) -> SideFiles:
    def document(name: str, kind: type[T]) -> T:
        return as_type(read_mapping(paths[name]) if name in paths else {}, kind, paths.get(name))

    config, legacy = document(CONFIG, _Config), document(SPECIAL_TOKENS, _Config)
    # As in transformers, special_tokens_map.json wins only over a config from before `added_tokens_decoder`.
    weakest_first = (legacy, config) if config.added_tokens_decoder else (config, legacy)
    named = {
        role: _content(token)
        for source in weakest_first
        for role in ("bos", "eos", "pad", "unk")
        if (token := getattr(source, f"{role}_token"))
    }
    special = {_content(token) for source in weakest_first for token in source.additional_special_tokens or ()}
    special |= {*named.values(), *(token.content for token in config.added_tokens_decoder.values() if token.special)}
    added = {index: (token, paths[ADDED_TOKENS]) for token, index in document(ADDED_TOKENS, dict[str, Id]).items()}
    added |= {index: (token.content, paths[CONFIG]) for index, token in config.added_tokens_decoder.items()}
    templates = _template_files(paths) or _templates(config)  # in transformers, any file hides all of the config's
    return SideFiles(config, named, special, added, templates, _ids(document(GENERATION, _Generation)))


def _content(token: str | Token) -> str:
    return token if isinstance(token, str) else token.content


def _template_files(paths: Mapping[str, Path]) -> dict[str, str]:
    named = {match[1]: path for name, path in paths.items() if (match := NAMED_TEMPLATE.fullmatch(name))}
    default = {DEFAULT_TEMPLATE: paths[TEMPLATE]} if TEMPLATE in paths else {}
    return {name: read_text(path) for name, path in (default | named).items()}


def _templates(config: _Config) -> dict[str, str]:
    if isinstance(config.chat_template, list):
        return {entry.name: entry.template for entry in config.chat_template}
    return {DEFAULT_TEMPLATE: config.chat_template} if config.chat_template else {}


def _ids(generation: _Generation) -> TokenIds:
    eos = generation.eos_token_id
    return TokenIds(
        generation.bos_token_id, (eos,) if isinstance(eos, int) else tuple(eos or ()), generation.pad_token_id
    )
