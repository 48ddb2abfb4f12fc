"""Text to ids, by the library that each kind of tokenizer is made for. Only verification needs this.

A GGUF's tokenizer is set up in the same libraries from its metadata, as llama.cpp would read it.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.tokenizer import sentencepiece_model
from ckptflow.tokenizer.description import Tokenizer
from ckptflow.tokenizer.splitting import LLAMA3_PATTERN, RULES
from ckptflow.tokenizer.text import damaged, read_json
from ckptflow.tokenizer.vocabulary import ADDED_TYPES, NORMAL, Vocabulary, unspell


def encode(tokenizer: Tokenizer, vocabulary: Vocabulary, texts: list[str]) -> list[list[int]] | None:
    """The ids of each text, without BOS or EOS. None where the files do not say how to split text."""
    if tokenizer.kind == "tiktoken":
        return _with_tiktoken(vocabulary, texts)
    if tokenizer.kind == "sentencepiece":
        return list(map(_sentencepiece(vocabulary.path.read_bytes(), vocabulary.path).encode, texts))
    if tokenizer.kind == "gguf" and vocabulary.scheme == "pieces":
        return _as_llama_cpp_pieces(tokenizer, vocabulary, texts)
    if tokenizer.kind != "tokenizer.json" and vocabulary.rule not in RULES:
        return None
    return _with_tokenizers(tokenizer, vocabulary, texts)


def _with_tiktoken(vocabulary: Vocabulary, texts: list[str]) -> list[list[int]]:
    from tiktoken import Encoding

    ranks = {unspell(token): rank for token, rank in vocabulary.of_type(NORMAL).items()}
    specials = vocabulary.of_type(*ADDED_TYPES)
    encoding = Encoding("llama", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    return [encoding.encode(text, allowed_special="all") for text in texts]


def _sentencepiece(model: bytes, path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=model)
    except (RuntimeError, ValueError) as error:
        raise damaged(path, error) from error


def _as_llama_cpp_pieces(tokenizer: Tokenizer, vocabulary: Vocabulary, texts: list[str]) -> list[list[int]] | None:
    """llama.cpp cuts the text at added tokens, and encodes each stretch between them as a text of its own."""
    model = sentencepiece_model.write(vocabulary, tokenizer.ids)
    if model is None:
        return None
    processor, added = _sentencepiece(model, vocabulary.path), vocabulary.of_type(*ADDED_TYPES)
    cut = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")
    return [
        [index for part in cut.split(text) for index in ([added[part]] if part in added else processor.encode(part))]
        for text in texts
    ]


def _with_tokenizers(tokenizer: Tokenizer, vocabulary: Vocabulary, texts: list[str]) -> list[list[int]]:
    """Loads only the merges that these texts can reach: all of LLaMA 3's would take the library 160 MiB."""
    definition = _from_file(vocabulary) if tokenizer.kind == "tokenizer.json" else _from_rule(tokenizer, vocabulary)
    if vocabulary.scheme != "other":
        tokens = set(vocabulary.tokens)
        unmerged = ("".join(encoding.tokens) for encoding in _run(definition, vocabulary, texts))
        reachable = {
            part
            for text in unmerged
            for start in range(len(text))
            for end in range(start + 2, len(text) + 1)
            if (part := text[start:end]) in tokens
        }
        definition["model"]["merges"] = [m for m in vocabulary.all_merges() if m.replace(" ", "") in reachable]
    return [encoding.ids for encoding in _run(definition, vocabulary, texts)]


def _from_file(vocabulary: Vocabulary) -> dict[str, Any]:
    sections = read_json(vocabulary.path, dict[str, msgspec.Raw])
    model = msgspec.json.decode(sections.pop("model"), type=dict[str, msgspec.Raw])
    if vocabulary.scheme != "other":
        model["merges"] = msgspec.Raw(b"[]")
    # Copies, so that the file's bytes can be freed.
    return {key: raw.copy() for key, raw in sections.items()} | {"model": {k: raw.copy() for k, raw in model.items()}}


def _from_rule(tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[str, Any]:
    rule = RULES[vocabulary.rule or ""]
    ids = msgspec.Raw(msgspec.json.encode({token: index for index, token in enumerate(vocabulary.tokens)}))
    return {
        "normalizer": None if tokenizer.kind == "gguf" else rule.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rule.steps},
        "model": {"type": "BPE", "ignore_merges": rule.whole_words, "vocab": ids, "merges": []},
    }


def _run(definition: dict[str, Any], vocabulary: Vocabulary, texts: list[str]) -> Iterator[Any]:
    import tokenizers

    try:
        encoder = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition))
        encoder.no_padding()
        encoder.no_truncation()
        # Like transformers, add the tokens that only the files beside the vocabulary list.
        known = {token.content for token in encoder.get_added_tokens_decoder().values()}
        added = [token for token in vocabulary.of_type(*ADDED_TYPES) if token not in known]
        encoder.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
        yield from (encoder.encode(text, add_special_tokens=False) for text in texts)
    except Exception as error:  # the library raises no narrower class
        raise damaged(vocabulary.path, error) from error
