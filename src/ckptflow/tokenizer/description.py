"""The record of a tokenizer that stages hand to each other: paths and ids, never a vocabulary."""

from typing import Literal

import msgspec

JSON = "tokenizer.json"
MODEL = "tokenizer.model"
VOCAB = "vocab.json"
MERGES = "merges.txt"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
GENERATION = "generation_config.json"

FILES: tuple[str, ...] = (JSON, MODEL, VOCAB, MERGES, CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE, GENERATION)

Kind = Literal["tokenizer.json", "sentencepiece", "tiktoken", "vocab+merges", "gguf"]


class TokenIds(msgspec.Struct, frozen=True):
    bos: int | None = None
    stops: tuple[int, ...] = ()  # the first is the main eos
    pad: int | None = None

    @property
    def eos(self) -> int | None:
        return self.stops[0] if self.stops else None


class Tokenizer(msgspec.Struct, frozen=True):
    kind: Kind | None = None  # None: no vocabulary, though there may be ids or a generation_config.json
    size: int = 0  # the highest id + 1, added tokens included
    ids: TokenIds = TokenIds()  # merged from every place that states any
    stated: TokenIds = TokenIds()  # the model config's own
    generation_stops: tuple[int, ...] = ()  # those of `ids.stops` that generation obeys
    files: dict[str, str] = {}
    gguf: str | None = None
    scaled_rope: bool = False


def merge_ids(*sources: TokenIds, rows: int | None = None) -> TokenIds:
    """The first bos and pad, and every stop id. Configs say -1, or keep a default, for an id that is no token."""

    def tokens(ids: list[int | None]) -> list[int]:
        return [index for index in ids if index is not None and index >= 0 and (rows is None or index < rows)]

    return TokenIds(
        bos=next(iter(tokens([source.bos for source in sources])), None),
        stops=tuple(dict.fromkeys(tokens([stop for source in sources for stop in source.stops]))),
        pad=next(iter(tokens([source.pad for source in sources])), None),
    )
