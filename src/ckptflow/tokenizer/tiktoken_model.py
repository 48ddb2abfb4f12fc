"""LLaMA 3's tokenizer.model: lines of a base64 token and its rank. Its special tokens live only in Meta's code."""

from base64 import b64decode, b64encode
from itertools import pairwise
from pathlib import Path

from ckptflow.tokenizer.description import TokenIds
from ckptflow.tokenizer.text import damaged, plain
from ckptflow.tokenizer.vocabulary import CONTROL, NORMAL, Vocabulary, spell, unspell

RULE = "llama-bpe"
SPECIAL_COUNT = 256

# Each special token's distance from the last rank. Those between are numbered as reserved.
_LLAMA_3 = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA_3_1 = _LLAMA_3 | {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")


def special_tokens(scaled_rope: bool) -> list[str]:
    names = _LLAMA_3_1 if scaled_rope else _LLAMA_3
    reserved = (f"reserved_special_token_{number}" for number in range(SPECIAL_COUNT))
    return [f"<|{names.get(offset) or next(reserved)}|>" for offset in range(SPECIAL_COUNT)]


def read(path: Path, scaled_rope: bool) -> Vocabulary:
    lines = (line.split() for line in plain(path.read_bytes()).splitlines() if line)
    try:
        ranks = {spell(b64decode(token, validate=True)): int(rank) for token, rank in lines}
    except ValueError as error:
        raise damaged(path, "neither a SentencePiece model nor tiktoken's lines of token and rank") from error
    tokens = sorted(ranks, key=ranks.__getitem__)
    if [ranks[token] for token in tokens] != list(range(len(tokens))) or not _has_every_byte(tokens):
        raise damaged(path, "ranks or single bytes are missing")
    specials = special_tokens(scaled_rope)
    stops = tuple(len(tokens) + specials.index(stop) for stop in STOPS if stop in specials)
    types = [NORMAL] * len(tokens) + [CONTROL] * len(specials)
    ids = TokenIds(len(tokens), stops)
    return Vocabulary(path, "bytes", tokens + specials, types, ids=ids, add_bos=True, rule=RULE, whole_words=True)


def write(vocabulary: Vocabulary) -> bytes | None:
    """None unless the ids, taken as ranks, merge text exactly as the vocabulary does."""
    if vocabulary.rule != RULE or vocabulary.obstacle or vocabulary.space_prefix:
        return None
    ranks = vocabulary.of_type(NORMAL)
    merged = (ranks.get(merge.replace(" ", ""), -1) for merge in vocabulary.all_merges())
    dense = list(ranks.values()) == list(range(len(ranks)))
    if not (dense and _has_every_byte(list(ranks)) and all(first <= second for first, second in pairwise(merged))):
        return None
    return b"".join(b"%s %d\n" % (b64encode(unspell(token)), rank) for token, rank in ranks.items())


def _has_every_byte(tokens: list[str]) -> bool:
    return sum(len(token) == 1 for token in tokens) == 256
