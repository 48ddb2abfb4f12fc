"""What transformers is given of a tokenizer. The other formats that are folders start from these files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptflow.errors import some
from ckptflow.plan.index import Index
from ckptflow.records.checkpoint import Copy
from ckptflow.records.documents import read_mapping, to_json
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer import Export, TokenIds, Tokenizer, generation, json_writer, sentencepiece_model
from ckptflow.tokenizer.description import (
    CONFIG,
    GENERATION,
    JSON,
    MODEL,
    MODEL_OWN,
    PROCESSOR_TEMPLATE,
    PROMPT_STYLE,
    SPECIAL_TOKENS,
    TEMPLATE,
)
from ckptflow.tokenizer.reading import Contents, load
from ckptflow.tokenizer.side_files import DEFAULT_TEMPLATE, with_true_bos
from ckptflow.tokenizer.splitting import RULES
from ckptflow.tokenizer.text import is_plain, plain
from ckptflow.tokenizer.vocabulary import ADDED_TYPES, Vocabulary

Files = dict[str, bytes | Copy]

GENERIC_CLASS = "PreTrainedTokenizerFast"  # obeys tokenizer.json as written, in transformers 4 and 5


def export(index: Index) -> Export:
    tokenizer = index.tokenizer
    if tokenizer.verbatim:
        return Export(copies(tokenizer), notes=[] if tokenizer.files.keys() - {*MODEL_OWN} else [absence(tokenizer)])
    contents = contents_of(index)
    files = folder_files(tokenizer, contents)
    if contents.vocabulary is None:
        return Export(files, notes=[absence(tokenizer)])
    # transformers would take the class from the architecture, and that one may build another tokenizer of the file.
    is_from_elsewhere = index.source.tokenizer_origin is not None or index.source.checkpoint.format != "hf"
    if CONFIG in tokenizer.files and not is_from_elsewhere:  # its own class may read a tiktoken file
        files = copies(tokenizer) | files
    fits_default_class = contents.vocabulary.rule == "gpt-2" and index.model.architecture == "gpt2"
    if (
        is_from_elsewhere
        and not fits_default_class
        and JSON in files
        and not stated_config(tokenizer).get("tokenizer_class")
    ):
        files[CONFIG] = to_json(built_config(tokenizer, contents, contents.vocabulary))
    notes = [f"{clash}; transformers follows {JSON}, other programs the flag" for clash in contents.disagreements]
    if PROMPT_STYLE in files:
        notes.append(f"only LitGPT reads {PROMPT_STYLE}; elsewhere, write prompts in that style yourself")
    return Export(files, notes=notes + rowless_notes(index, contents.vocabulary))


def contents_of(index: Index) -> Contents:
    """An early GGUF names no rule for splitting text, so there the override supplies it."""
    contents, name = load(index.tokenizer), index.overrides.pre_tokenizer
    vocabulary, rule = contents.vocabulary, RULES.get(name or "")
    if contents.kind != "gguf" or vocabulary is None or vocabulary.rule not in (None, "default") or rule is None:
        return contents
    return contents._replace(vocabulary=replace(vocabulary, rule=name, whole_words=rule.whole_words, nfc=rule.nfc))


def absence(tokenizer: Tokenizer) -> str:
    if unread := [name for name in tokenizer.copied if name not in MODEL_OWN]:
        return f"the tokenizer ({some(unread)}) is of a kind that only transformers reads; it is copied as it is"
    return "the source has no tokenizer, so the result has none; set `tokenizer` to supply one"


def rowless_notes(index: Index, vocabulary: Vocabulary) -> list[str]:
    rowless = vocabulary.tokens[index.model.vocab :]
    return (
        [f"the embedding has no row for {some(rowless)}; here as in the source, no text may use it"] if rowless else []
    )


def folder_files(tokenizer: Tokenizer, contents: Contents) -> Files:
    """The source's files, and whatever transformers needs beside them."""
    files, vocabulary = copies(tokenizer), contents.vocabulary
    if vocabulary and MODEL in files and not sentencepiece_model.detect(Path(tokenizer.files[MODEL])):
        del files[MODEL]  # tiktoken's, which other programs would take for SentencePiece's
    loadable = is_loadable(tokenizer)
    if vocabulary and not loadable:
        files[JSON] = json_writer.write(vocabulary, tokenizer.ids)
        files[CONFIG] = to_json(built_config(tokenizer, contents, vocabulary))
    elif tokenizer.processor and DEFAULT_TEMPLATE in contents.templates:
        has_template = files.keys() & {TEMPLATE, PROCESSOR_TEMPLATE} or stated_config(tokenizer).get("chat_template")
        files |= {} if has_template else {TEMPLATE: contents.templates[DEFAULT_TEMPLATE].encode()}
    needs_stops = tokenizer.ids.stops and (not loadable or _has_stop_in_config_alone(tokenizer, contents))
    if GENERATION not in files and (needs_stops or generation.settings(tokenizer)):
        files[GENERATION] = _generation_config(tokenizer)
    return files


def is_loadable(tokenizer: Tokenizer) -> bool:
    """Whether transformers loads the source's files as they are."""
    has_class = CONFIG in tokenizer.files and tokenizer.kind in ("sentencepiece", "vocab+merges")
    return has_class or JSON in tokenizer.files


def copies(tokenizer: Tokenizer) -> Files:
    """The source's files, without private values, training leftovers, byte-order marks or CRLF."""

    def copy(name: str, path: Path) -> bytes | Copy:
        if name in (CONFIG, GENERATION, SPECIAL_TOKENS, PROCESSOR_TEMPLATE, PROMPT_STYLE):
            stated = read_mapping(path)
            public = generation.for_inference(stated) if name == GENERATION else with_true_bos(without_private(stated))
            if public != stated:
                return to_json(public)
        if name in tokenizer.copied or (name == MODEL and sentencepiece_model.detect(path)) or is_plain(path):
            return Copy(str(path))
        return plain(path.read_bytes())

    return {name: copy(name, Path(path)) for name, path in tokenizer.files.items()}


def stated_config(tokenizer: Tokenizer) -> dict[str, Any]:
    path = tokenizer.files.get(CONFIG)
    return with_true_bos(without_private(read_mapping(Path(path)))) if path else {}


def token_names(vocabulary: Vocabulary, **ids: int | None) -> dict[str, str]:
    # transformers makes any token named in its config special, which would change how an ordinary one is split.
    return {
        f"{role}_token": vocabulary.tokens[index]
        for role, index in ids.items()
        if index is not None and index < len(vocabulary.tokens) and vocabulary.types[index] in ADDED_TYPES
    }


def template_entry(templates: dict[str, str]) -> dict[str, Any]:
    if templates.keys() - {DEFAULT_TEMPLATE}:
        return {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}
    return {"chat_template": templates[DEFAULT_TEMPLATE]} if templates else {}


def built_config(tokenizer: Tokenizer, contents: Contents, vocabulary: Vocabulary) -> dict[str, Any]:
    ids = tokenizer.ids
    config = {
        "tokenizer_class": GENERIC_CLASS,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **token_names(vocabulary, bos=ids.bos, eos=ids.eos, pad=ids.pad, unk=vocabulary.unknown),
        **template_entry(contents.templates),
    }
    return config | stated_config(tokenizer)


def _has_stop_in_config_alone(tokenizer: Tokenizer, contents: Contents) -> bool:
    return not set(tokenizer.ids.stops) <= set(contents.ids(TokenIds()).stops)


def every_stop(tokenizer: Tokenizer, contents: Contents) -> Files:
    """For a target whose own config has no place for stop ids."""
    embedded = tokenizer.kind == "gguf" and tokenizer.ids.stops
    is_needed = embedded or _has_stop_in_config_alone(tokenizer, contents)
    return {GENERATION: _generation_config(tokenizer)} if is_needed else {}


def _generation_config(tokenizer: Tokenizer) -> bytes:
    ids = tokenizer.ids
    known = {key: index for key, index in (("bos_token_id", ids.bos), ("pad_token_id", ids.pad)) if index is not None}
    stops = {"eos_token_id": ids.stops if len(ids.stops) > 1 else ids.eos} if ids.stops else {}
    return to_json(known | generation.settings(tokenizer) | stops)
