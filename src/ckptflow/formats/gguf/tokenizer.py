"""What llama.cpp is given of a tokenizer, and the tokenizers to which it would give other ids."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckptflow.errors import InputError, RefusalError, some, unknown
from ckptflow.formats.hf.tokenizer import rowless_notes
from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, TokenIds, generation, gguf_keys, llama_cpp
from ckptflow.tokenizer.description import GENERATION, PROMPT_STYLE
from ckptflow.tokenizer.gguf_keys import PREFIX, Algorithm
from ckptflow.tokenizer.reading import Contents, load
from ckptflow.tokenizer.splitting import OTHER_NAMES, RULES
from ckptflow.tokenizer.vocabulary import ADDED_TYPES, BYTE, NORMAL, Vocabulary, unspell


def export(index: Index) -> Export:
    tokenizer, rows = index.tokenizer, index.model.vocab
    contents = load(tokenizer)
    vocabulary = contents.vocabulary
    if vocabulary is None:
        has = f"only {some(tokenizer.copied)}, of a kind that it cannot hold" if tokenizer.copied else "none"
        raise RefusalError(f"gguf needs a tokenizer and the source has {has}; supply one with the `tokenizer` setting")
    override = _checked_override(vocabulary, index.overrides.pre_tokenizer)
    sampling = generation.gguf_keys(tokenizer, json.loads(index.model.hf_config))
    if tokenizer.kind == "gguf" and not tokenizer.files:
        metadata = gguf_keys.embedded(vocabulary.path) | ({PREFIX + "pre": override} if override else {})
        return Export(metadata=gguf_keys.padded(metadata, rows) | sampling)
    if obstacle := next(_obstacles(index, contents, vocabulary), None):
        raise _refusal(vocabulary, obstacle)
    rule, rule_notes = _rule(vocabulary, override) if vocabulary.scheme == "bytes" else (None, [])
    algorithm = "gpt2" if rule else _piece_algorithm(index, vocabulary)
    ids, stop_notes = _id_keys(vocabulary, tokenizer.ids, rows)
    metadata = gguf_keys.write_vocabulary(vocabulary, algorithm, rule) | ids
    metadata |= gguf_keys.write_templates(contents.templates) | sampling
    if metadata.get(PREFIX + "unknown_token_id", 0) >= rows:
        del metadata[PREFIX + "unknown_token_id"]
    notes = [*stop_notes, *rule_notes, *_notes(index, contents, vocabulary), *rowless_notes(index, vocabulary)]
    return Export(metadata=gguf_keys.padded(metadata, rows), notes=notes)


def fitting_name(index: Index, name: str | None) -> str | None:
    """A `general.name` under which llama.cpp splits text as the source does: it treats Phi-3 apart, by its name."""
    vocabulary = load(index.tokenizer).vocabulary
    if vocabulary is not None and _strips_as_phi3(vocabulary):
        return name if llama_cpp.strips_after_added_tokens(name) else f"{name} (Phi-3)" if name else "Phi-3"
    return name and re.sub(r"(?i)(phi)-?(3)", r"\1 \2", name)


def _strips_as_phi3(vocabulary: Vocabulary) -> bool:
    added = vocabulary.of_type(*ADDED_TYPES).keys()
    expected = {token: {"rstrip"} for token in added - {*llama_cpp.NEVER_STRIPPING}}
    return added >= {"</s>", *llama_cpp.NEVER_STRIPPING} and vocabulary.stripping == expected


def _refusal(vocabulary: Vocabulary, cause: str) -> RefusalError:
    return RefusalError(
        f"{vocabulary.path}: llama.cpp would give other token ids, as {cause}; "
        "convert to hf or litgpt, or set `tokenizer` to another"
    )


def _obstacles(index: Index, contents: Contents, vocabulary: Vocabulary) -> Iterator[str]:
    if vocabulary.obstacle:
        yield vocabulary.obstacle
    if vocabulary.unigram:
        yield "it is a unigram model"
    if vocabulary.normalizers:
        yield "it normalises text or removes spaces"
    if vocabulary.splits_special_tokens:
        yield "split_special_tokens is set"
    if vocabulary.scheme == "bytes" and vocabulary.space_prefix:
        yield "add_prefix_space is set, and llama.cpp adds no space for a byte-level tokenizer"
    if vocabulary.scheme == "pieces" and not _covers_every_byte(vocabulary):
        yield "it has no byte pieces for unknown characters"
    if vocabulary.scheme == "bytes" and not any(vocabulary.all_merges()):
        yield "it has no merges"
    if len(set(vocabulary.tokens)) < len(vocabulary.tokens):
        yield "two of its ids have the same token"
    templates = "".join(contents.templates.values())
    if vocabulary.long_prefix and _long_prefix(vocabulary) not in templates:  # GLM's templates write theirs
        yield f"it puts several tokens before each text ({_long_prefix(vocabulary)})"
    for token_id, token in enumerate(vocabulary.tokens[index.model.vocab :], index.model.vocab):
        if token in templates or token_id in (contents.named.bos, contents.named.eos):
            yield f"prompts use {token}, for which the embedding has no row"


def _long_prefix(vocabulary: Vocabulary) -> str:
    return "".join(vocabulary.name(index) or "" for index in vocabulary.long_prefix)


def _covers_every_byte(vocabulary: Vocabulary) -> bool:
    """Gemma 2 has a tab in place of that byte's piece."""
    pieces = vocabulary.of_type(BYTE)
    return all(f"<0x{byte:02X}>" in pieces or (byte < 128 and chr(byte) in vocabulary.tokens) for byte in range(256))


def _checked_override(vocabulary: Vocabulary, name: str | None) -> str | None:
    if name is None:
        return None
    if name not in RULES and name not in OTHER_NAMES:
        raise unknown("pre_tokenizer", name, sorted([*RULES, *OTHER_NAMES]))
    if vocabulary.scheme == "pieces" and name != "default":
        raise InputError(f"{vocabulary.path}: pre_tokenizer applies only to byte-level tokenizers; remove the override")
    recognised = RULES.get(vocabulary.rule or "")
    if recognised and (name not in RULES or RULES[name].patterns != recognised.patterns):
        raise InputError(
            f"{vocabulary.path}: the override pre_tokenizer is {name}, but this tokenizer splits text by the rule "
            f"that llama.cpp calls {vocabulary.rule}; remove the override"
        )
    return name


def _rule(vocabulary: Vocabulary, override: str | None) -> tuple[str, list[str]]:
    name = override or vocabulary.rule
    if name is None:
        raise RefusalError(
            f"{vocabulary.path}: its rule for splitting text is none that ckptflow recognises, and a wrong one gives "
            "wrong token ids; state llama.cpp's name for it with the override `pre_tokenizer`"
        )
    if name not in RULES:
        return name, []
    notes = []
    if name == "tiny_aya":
        notes.append("llama.cpp splits text otherwise at a capital inside a word, and at a number after several spaces")
    elif RULES[name].goes_by_case:
        notes.append("llama.cpp splits words otherwise at combining marks, as in Hindi, and at capitals outside ASCII")
    if RULES[name].whole_words != vocabulary.whole_words and (words := _unmerged_words(vocabulary)):
        cause = f"ignore_merges differs in its rule {name}, which matters for {some(map(repr, words))}"
        if override is None:
            raise _refusal(vocabulary, f"{cause} (the override `pre_tokenizer: {name}` accepts that)")
        notes.append(f"llama.cpp gives other ids to {len(words):,} words, as {cause}")
    return name, notes


def _unmerged_words(vocabulary: Vocabulary) -> list[str]:
    """The tokens that a word gets only if it is taken whole."""
    words = []
    for parts in vocabulary.unmerged(vocabulary.of_type(NORMAL)):
        with suppress(UnicodeDecodeError):  # part of a character is no word
            words.append(unspell("".join(parts)).decode())
    return words


def _piece_algorithm(index: Index, vocabulary: Vocabulary) -> Algorithm:
    """Scores serve most tokenizers of pieces. llama.cpp follows merges only for one of Gemma 4's kind."""
    if vocabulary.merges is None:
        return "llama"
    normal = vocabulary.of_type(NORMAL)
    spans_lines = any("\n" in token and token.strip("\n") for token in normal)
    is_like_gemma4 = vocabulary.add_bos and not vocabulary.space_prefix and not spans_lines
    if is_like_gemma4 and (index.model.architecture or "").startswith("gemma4"):
        return "gemma4"
    # By scores, any two neighbours that spell a token are joined, whether or not a merge says so.
    merges = set(vocabulary.merges)
    splits = ((token, token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    suspects = {token for token, a, b in splits if a in normal and b in normal and f"{a} {b}" not in merges}
    joined = sorted("".join(parts) for parts in vocabulary.unmerged(suspects) if len(parts) == 2) if suspects else []
    if joined and not is_like_gemma4:
        raise _refusal(vocabulary, f"it would make {some(map(repr, joined))}, which this tokenizer's merges never do")
    return "gemma4" if joined else "llama"


def _id_keys(vocabulary: Vocabulary, ids: TokenIds, rows: int) -> tuple[dict[str, Any], list[str]]:
    """The keys for BOS, padding and stops, and notes on where llama.cpp will stop otherwise."""
    by_text = {token: index for token, index in vocabulary.of_type(*ADDED_TYPES).items() if index < rows}
    known = llama_cpp.stops(by_text, {})
    # Stops that llama.cpp knows by their text need no key, so they take only the two that are meant for them.
    unknown_stops = [stop for stop in ids.stops[1:] if stop not in known]
    others = [*unknown_stops, *(stop for stop in ids.stops[1:] if stop in known)][: max(2, len(unknown_stops))]
    others.sort(key=lambda stop: vocabulary.name(stop) == "<|eom_id|>")
    keys = dict(zip(llama_cpp.STOP_KEYS, [*ids.stops[:1], *others], strict=False))
    obeyed, notes = llama_cpp.stops(by_text, keys), []
    if lost := [stop for stop in ids.stops if stop not in obeyed]:
        notes.append(f"GGUF has no place for these stop ids: {some(lost)}")
    if extra := [vocabulary.tokens[stop] for stop in obeyed if stop not in ids.stops]:
        notes.append(f"llama.cpp also stops at {some(extra)}, which it knows by name")
    if not ids.stops:
        notes.append("the source names no stop id, so llama.cpp will stop at its default one")
    # Without a BOS, llama.cpp would start an empty prompt with an ordinary token.
    optional = {"bos_token_id": ids.eos if ids.bos is None else ids.bos, "padding_token_id": ids.pad}
    return {PREFIX + key: index for key, index in (keys | optional).items() if index is not None}, notes


def _notes(index: Index, contents: Contents, vocabulary: Vocabulary) -> Iterator[str]:
    yield from (f"{clash}; the result follows the flag" for clash in contents.disagreements)
    settings = {key for key, value in generation.settings(index.tokenizer).items() if value is not None}
    if left := sorted(filter(generation.is_setting, settings - {*generation.SAMPLING, "do_sample"})):
        yield f"GGUF has no place for these settings of {GENERATION}: {some(left)}"
    if PROMPT_STYLE in index.tokenizer.files:
        yield f"GGUF has no place for LitGPT's {PROMPT_STYLE}; write prompts in that style yourself"
    if vocabulary.long_prefix:
        yield f"llama.cpp cannot put {_long_prefix(vocabulary)} before a text; outside chats, write it yourself"
    if vocabulary.nfc:
        yield "llama.cpp does not compose Unicode accents as this tokenizer does; give it text in NFC"
    if vocabulary.irregular_prefix and vocabulary.space_prefix:
        yield "llama.cpp adds a space after a special token and before a leading space; the source may not"
    if vocabulary.stripping and not _strips_as_phi3(vocabulary):
        yield f"llama.cpp ignores lstrip, rstrip and single_word on {some(sorted(vocabulary.stripping))}"
