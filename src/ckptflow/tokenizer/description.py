"""The names of a tokenizer's files, and the records of it that stages hand to each other."""

import re
from typing import Any, Literal

import msgspec

from ckptflow.records.checkpoint import TEMPLATE_FOLDER, Copy

JSON = "tokenizer.json"
MODEL = "tokenizer.model"
VOCAB = "vocab.json"
MERGES = "merges.txt"
TEKKEN = "tekken.json"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
GENERATION = "generation_config.json"
PROMPT_STYLE = "prompt_style.yaml"

MODEL_OWN = (GENERATION, PROMPT_STYLE)  # these belong to the model, and stay when its tokenizer is replaced
FILES = (
    JSON,
    MODEL,
    VOCAB,
    MERGES,
    TEKKEN,
    CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    TEMPLATE,
    PROCESSOR_TEMPLATE,
    *MODEL_OWN,
)
NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/([^./][^/]*)\.jinja")

# The files of transformers' other tokenizer classes are copied unread.
_UNREAD_VOCABULARIES = frozenset(
    {"vocab.txt", "vocab-src.json", "prophetnet.tokenizer", "source.spm"}
    | {f"{stem}.model" for stem in ("spiece", "spm", "spm_char", "sentencepiece", "sentencepiece.bpe")}
)
_UNREAD_COMPANIONS = re.compile(
    r"(entity_vocab|target_vocab|vocab-tgt|word_shape|word_pronunciation|normalizer|emoji|byte_maps)\.json"
    r"|target\.spm|bpe\.codes|dict\.txt|\w+\.tiktoken|tokenization_\w+\.py"
)
VOCABULARIES = _UNREAD_VOCABULARIES | {JSON, MODEL, VOCAB, TEKKEN}


def is_unread(name: str) -> bool:
    return name in _UNREAD_VOCABULARIES or _UNREAD_COMPANIONS.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    return name in FILES or is_unread(name) or NAMED_TEMPLATE.fullmatch(name) is not None


Kind = Literal["tokenizer.json", "sentencepiece", "tiktoken", "tekken", "vocab+merges", "gguf"]


class TokenIds(msgspec.Struct, frozen=True):
    bos: int | None = None
    stops: tuple[int, ...] = ()  # the first is the main eos
    pad: int | None = None

    @property
    def eos(self) -> int | None:
        return self.stops[0] if self.stops else None


class Tokenizer(msgspec.Struct, frozen=True):
    kind: Kind | None = None  # None: no vocabulary that we read, though there may be ids or a generation_config.json
    size: int = 0  # the highest id + 1, added tokens included
    ids: TokenIds = TokenIds()  # merged from every place that states any
    stated: TokenIds = TokenIds()  # the model config's own
    files: dict[str, str] = {}
    gguf: str | None = None  # the source, if it is a GGUF; a vocabulary in `files` replaces its own
    processor: str | None = None  # a multimodal model's processor_config.json, which may hold the chat template
    scaled_rope: bool = False
    verbatim: bool = False  # of an undeclared architecture: no file is interpreted or added

    @property
    def copied(self) -> list[str]:
        """The files that a result holds byte for byte, though we do not read them."""
        unread = () if self.kind else VOCABULARIES
        return [name for name in self.files if self.verbatim or is_unread(name) or name in unread]

    @property
    def embedded_in(self) -> str | None:
        """The GGUF whose tokenizer this is."""
        return None if self.files.keys() & {*VOCABULARIES, MERGES} else self.gguf


class Export(msgspec.Struct):
    """What a format is given of a tokenizer."""

    files: dict[str, bytes | Copy] = {}
    metadata: dict[str, Any] = {}  # GGUF keys
    notes: list[str] = []


def merge_ids(*sources: TokenIds, rows: int | None = None) -> TokenIds:
    """The first bos and pad, and every stop id. Configs say -1, or keep a default, for an id that is no token."""

    def tokens(ids: list[int | None]) -> list[int]:
        return [index for index in ids if index is not None and index >= 0 and (rows is None or index < rows)]

    return TokenIds(
        bos=next(iter(tokens([source.bos for source in sources])), None),
        stops=tuple(dict.fromkeys(tokens([stop for source in sources for stop in source.stops]))),
        pad=next(iter(tokens([source.pad for source in sources])), None),
    )
