"""Mistral's tekken.json: the special tokens, then tiktoken's ranks."""

from pathlib import Path
from typing import Annotated

import msgspec

from ckptflow.tokenizer.description import TokenIds, merge_ids
from ckptflow.tokenizer.splitting import byte_level, recognise, split
from ckptflow.tokenizer.text import damaged, read_json
from ckptflow.tokenizer.vocabulary import CONTROL, MAX_TOKENS, NORMAL, Vocabulary, spell

# The first files list no special tokens, and leave these to Mistral's code.
FIRST_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]",
    "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: _Count
    default_num_special_tokens: _Count


class _Ranked(msgspec.Struct):
    token_bytes: bytes


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class _File(msgspec.Struct):
    config: _Config
    vocab: list[_Ranked]
    special_tokens: list[_Special] | None = None


def read(path: Path) -> Vocabulary:
    file = read_json(path, _File)
    count = file.config.default_num_special_tokens
    names = {token.rank: token.token_str for token in file.special_tokens or ()} or dict(enumerate(FIRST_SPECIALS))
    specials = [names.get(index, f"<SPECIAL_{index}>") for index in range(count)]
    tokens = [spell(token.token_bytes) for token in file.vocab[: max(0, file.config.default_vocab_size - count)]]
    if len({token for token in tokens if len(token) == 1}) != 256:
        raise damaged(path, "single bytes are missing")
    vocabulary = Vocabulary(path, "bytes", specials + tokens, [CONTROL] * count + [NORMAL] * len(tokens))
    bos, eos, pad, vocabulary.unknown = (
        specials.index(token) if token in specials else None for token in ("<s>", "</s>", "<pad>", "<unk>")
    )
    vocabulary.ids = merge_ids(TokenIds(bos, () if eos is None else (eos,), pad))
    vocabulary.add_bos, vocabulary.whole_words = bos is not None, True
    vocabulary.rule = recognise([split(file.config.pattern), byte_level(use_regex=False)], whole_words=True, nfc=False)
    return vocabulary
