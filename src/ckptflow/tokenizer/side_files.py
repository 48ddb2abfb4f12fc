"""What the small files beside a vocabulary say: named and added tokens, chat templates, stop ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from ckptflow.records.documents import as_type, read_mapping
from ckptflow.tokenizer.description import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION,
    NAMED_TEMPLATE,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TokenIds,
)
from ckptflow.tokenizer.text import read_text
from ckptflow.tokenizer.vocabulary import STRIP_FLAGS

T = TypeVar("T")
Id = Annotated[int, msgspec.Meta(ge=0)]

DEFAULT_TEMPLATE = "default"
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order in which transformers adds new ones
TRUE_BOS = "bos_outside_litgpt"  # where a LitGPT result keeps the BOS when it must name another as `bos_token`


class Token(msgspec.Struct):
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    @property
    def strips(self) -> set[str]:
        return {flag for flag in STRIP_FLAGS if getattr(self, flag)}


class _Template(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    tokenizer_class: str | None = None
    auto_map: Any = None  # names code that comes with the tokenizer
    bos_token: str | Token | None = None
    eos_token: str | Token | None = None
    pad_token: str | Token | None = None
    unk_token: str | Token | None = None
    sep_token: str | Token | None = None
    cls_token: str | Token | None = None
    mask_token: str | Token | None = None
    additional_special_tokens: list[str | Token] | None = None
    extra_special_tokens: list[str | Token] | dict[str, str | Token] | None = None
    added_tokens_decoder: dict[Id, Token] = {}
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    split_special_tokens: bool | None = None
    fix_mistral_regex: bool | None = None
    chat_template: str | list[_Template] | dict[str, str] | None = None


class _Generation(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class SideFiles(NamedTuple):
    config: _Config
    named: dict[str, str]  # role -> token
    special: list[str]  # every token that is named, with a role or without
    added: dict[int, tuple[Token, Path]]  # each token with the file that adds it
    templates: dict[str, str]
    generation: TokenIds


def with_true_bos(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key != TRUE_BOS}
    return kept | ({"bos_token": config[TRUE_BOS]} if TRUE_BOS in config else {})


def read(paths: Mapping[str, Path], processor: Path | None) -> SideFiles:
    def document(path: Path | None, kind: type[T]) -> T:
        return as_type(read_mapping(path) if path else {}, kind, path)

    stated = with_true_bos(read_mapping(paths[CONFIG])) if CONFIG in paths else {}
    config, legacy = as_type(stated, _Config, paths.get(CONFIG)), document(paths.get(SPECIAL_TOKENS), _Config)
    # As in transformers, the two older files count only beside a config from before `added_tokens_decoder`.
    is_current = bool(config.added_tokens_decoder)
    weakest_first = (config,) if is_current else (config, legacy)
    named = {role: _content(t) for role in ROLES for source in weakest_first if (t := getattr(source, f"{role}_token"))}
    special = [*named.values(), *(token for source in weakest_first for token in _unnamed(source))]
    if is_current:
        added = {index: (token, paths[CONFIG]) for index, token in config.added_tokens_decoder.items()}
    else:
        listed = document(paths.get(ADDED_TOKENS), dict[str, Id])
        added = {index: (Token(token), paths[ADDED_TOKENS]) for token, index in listed.items()}
    # In transformers any template file hides all of the config's. Only a processor reads the last two files.
    templates = (
        _template_files(paths)
        or _templates(config)
        or _templates(document(paths.get(PROCESSOR_TEMPLATE), _Config))
        or _templates(document(processor, _Config))
    )
    return SideFiles(config, named, special, added, templates, _ids(document(paths.get(GENERATION), _Generation)))


def _unnamed(config: _Config) -> list[str]:
    extra = config.extra_special_tokens or []
    tokens = [*(config.additional_special_tokens or ()), *(extra.values() if isinstance(extra, dict) else extra)]
    return [content for token in tokens if (content := _content(token))]


def _content(token: str | Token) -> str:
    return token if isinstance(token, str) else token.content


def _template_files(paths: Mapping[str, Path]) -> dict[str, str]:
    named = {match[1]: path for name, path in paths.items() if (match := NAMED_TEMPLATE.fullmatch(name))}
    default = {DEFAULT_TEMPLATE: paths[TEMPLATE]} if TEMPLATE in paths else {}
    return {name: read_text(path) for name, path in (default | named).items()}


def _templates(config: _Config) -> dict[str, str]:
    if isinstance(config.chat_template, list):
        return {entry.name: entry.template for entry in config.chat_template}
    if isinstance(config.chat_template, dict):
        return config.chat_template
    return {DEFAULT_TEMPLATE: config.chat_template} if config.chat_template else {}


def _ids(generation: _Generation) -> TokenIds:
    eos = generation.eos_token_id
    return TokenIds(
        generation.bos_token_id, (eos,) if isinstance(eos, int) else tuple(eos or ()), generation.pad_token_id
    )
