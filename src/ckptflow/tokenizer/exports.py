"""What each target format is given of a tokenizer, and notes on what it cannot hold."""

from pathlib import Path
from typing import Any

import msgspec

from ckptflow.errors import RefusalError, some
from ckptflow.records.checkpoint import Copy
from ckptflow.records.documents import read_mapping, to_json
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer import gguf_keys, sentencepiece_model, tiktoken_model, tokenizer_json
from ckptflow.tokenizer.description import CONFIG, GENERATION, JSON, MODEL, TokenIds, Tokenizer
from ckptflow.tokenizer.reading import Contents, load
from ckptflow.tokenizer.side_files import DEFAULT_TEMPLATE
from ckptflow.tokenizer.splitting import RULES
from ckptflow.tokenizer.text import plain
from ckptflow.tokenizer.vocabulary import NORMAL, Vocabulary

Files = dict[str, bytes | Copy]

_GENERIC_CLASS = "PreTrainedTokenizerFast"  # obeys tokenizer.json as written, in transformers 4 and 5


class Export(msgspec.Struct):
    files: Files = {}
    metadata: dict[str, Any] = {}  # GGUF keys
    notes: list[str] = []


def export_hf(tokenizer: Tokenizer) -> Export:
    if tokenizer.verbatim:
        return Export(_copies(tokenizer), notes=[] if tokenizer.files.keys() - {GENERATION} else [_absence(tokenizer)])
    contents = load(tokenizer)
    return Export(_hf_files(tokenizer, contents), notes=[] if contents.vocabulary else [_absence(tokenizer)])


def export_litgpt(tokenizer: Tokenizer) -> Export:
    contents = load(tokenizer)
    vocabulary = contents.vocabulary
    files = _hf_files(tokenizer, contents) | _every_stop(tokenizer, contents)
    if vocabulary is None:
        return Export(files, notes=[_absence(tokenizer)])
    if JSON not in files and (MODEL not in files or _beyond_model(tokenizer)):
        files[JSON] = tokenizer_json.write(vocabulary, tokenizer.ids)
    stated = _document(tokenizer, CONFIG)
    config = dict(stated) if _is_loadable(tokenizer) and stated else _config(tokenizer, contents, vocabulary)
    if not stated.get("tokenizer_class"):
        # LitGPT keeps the spaces between streamed pieces only for a class of this name.
        plain_pieces = vocabulary.scheme == "pieces" and not (vocabulary.unigram or vocabulary.normalizers)
        config["tokenizer_class"] = "LlamaTokenizer" if plain_pieces else _GENERIC_CLASS
    # It reads these from this file alone, and ignores what tokenizer.json puts before a text.
    names = _names(vocabulary, tokenizer.ids.bos if vocabulary.add_bos else None, tokenizer.ids.eos)
    config |= {key: name for key, name in names.items() if not config.get(key)}
    if config.get("add_bos_token", config["tokenizer_class"] == "LlamaTokenizer") != vocabulary.add_bos:
        config["add_bos_token"] = vocabulary.add_bos
    if config != stated:
        files[CONFIG] = to_json(config)
    notes = ["LitGPT uses its own prompt styles; the chat template is only carried along"] if contents.templates else []
    return Export(files, notes=notes)


def export_lit_llama(tokenizer: Tokenizer) -> Export:
    return _export_model(tokenizer, "lit-llama", reads_tiktoken=False)


def export_meta(tokenizer: Tokenizer) -> Export:
    return _export_model(tokenizer, "Meta's code", reads_tiktoken=True)


def export_gguf(tokenizer: Tokenizer, rows: int, pre_tokenizer: str | None) -> Export:
    contents = load(tokenizer)
    vocabulary = contents.vocabulary
    if vocabulary is None:
        has = f"only {some(tokenizer.copied)}, of a kind that it cannot hold" if tokenizer.copied else "none"
        raise RefusalError(f"gguf needs a tokenizer and the source has {has}; supply one with the `tokenizer` setting")
    if tokenizer.gguf is not None and not tokenizer.files:
        metadata = gguf_keys.embedded(vocabulary.path)
        if pre_tokenizer:
            metadata[gguf_keys.PREFIX + "pre"] = pre_tokenizer
        return Export(metadata=gguf_keys.padded(metadata, rows))
    metadata = gguf_keys.write_vocabulary(vocabulary, pre_tokenizer or vocabulary.rule)
    metadata |= gguf_keys.write_ids(vocabulary, tokenizer.ids) | gguf_keys.write_templates(contents.templates)
    return Export(metadata=gguf_keys.padded(metadata, rows), notes=_gguf_notes(tokenizer, vocabulary))


def _absence(tokenizer: Tokenizer) -> str:
    if unread := [name for name in tokenizer.copied if name != GENERATION]:
        return f"the tokenizer ({some(unread)}) is of a kind that only transformers reads; it is copied as it is"
    return "the source has no tokenizer, so the result has none; set `tokenizer` to supply one"


def _gguf_notes(tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[str]:
    notes = []
    if extra := tokenizer.ids.stops[len(gguf_keys.STOP_KEYS) :]:
        notes.append(f"GGUF holds {len(gguf_keys.STOP_KEYS)} stop ids; left out: {some(extra)}")
    if not tokenizer.ids.stops:
        notes.append("the source names no stop id, so llama.cpp will stop at its default one")
    keys = _document(tokenizer, GENERATION)
    if settings := [key for key in keys if not key.startswith("_") and not key.endswith(("_token_id", "_version"))]:
        notes.append(f"these settings of {GENERATION} are left out: {some(sorted(settings))}")
    if vocabulary.rule in RULES and RULES[vocabulary.rule].normalizer:
        notes.append("llama.cpp does not compose Unicode accents as this tokenizer does; give it text in NFC")
    if vocabulary.absorbs_space:
        notes.append("llama.cpp adds a space after a special token and before a leading space; the source may not")
    if vocabulary.stripping:
        notes.append(f"llama.cpp ignores lstrip, rstrip and single_word on {some(sorted(vocabulary.stripping))}")
    return notes


def _export_model(tokenizer: Tokenizer, program: str, reads_tiktoken: bool) -> Export:
    """For a program that reads only tokenizer.model. The other files ride along for the way back."""
    contents = load(tokenizer)
    vocabulary = contents.vocabulary
    native = tokenizer.kind == "sentencepiece" or (tokenizer.kind == "tiktoken" and reads_tiktoken)
    files = (_copies(tokenizer) if native else _hf_files(tokenizer, contents)) | _every_stop(tokenizer, contents)
    if vocabulary is None:
        return Export(files, notes=[_absence(tokenizer)])
    notes = []
    if MODEL in files:
        if extra := _beyond_model(tokenizer):
            notes.append(f"{program} will not know the {extra} added tokens that {MODEL} lacks")
    elif model := sentencepiece_model.write(vocabulary, tokenizer.ids):
        files[MODEL] = model
    elif reads_tiktoken and (model := tiktoken_model.write(vocabulary)):
        files[MODEL] = model
        if vocabulary.tokens[vocabulary.types.count(NORMAL) :] not in map(tiktoken_model.special_tokens, (False, True)):
            notes.append(f"{program} assumes LLaMA 3's {tiktoken_model.SPECIAL_COUNT} special tokens, not this model's")
    else:
        notes.append(f"{program} cannot use this kind of tokenizer; its Hugging Face files are only carried along")
    if contents.templates:
        notes.append(f"{program} does not use the chat template; it is only carried along")
    return Export(files, notes=notes)


def _hf_files(tokenizer: Tokenizer, contents: Contents) -> Files:
    files, vocabulary = _copies(tokenizer), contents.vocabulary
    if MODEL in files and not sentencepiece_model.detect(Path(tokenizer.files[MODEL])):
        del files[MODEL]  # tiktoken's, which other programs would take for SentencePiece's
    loadable = _is_loadable(tokenizer)
    if vocabulary and not loadable:
        files[JSON] = tokenizer_json.write(vocabulary, tokenizer.ids)
        files[CONFIG] = to_json(_config(tokenizer, contents, vocabulary))
    if GENERATION not in files and tokenizer.ids.stops and (not loadable or _lacks_stops(tokenizer, contents)):
        files[GENERATION] = _generation_config(tokenizer)
    return files


def _is_loadable(tokenizer: Tokenizer) -> bool:
    """Whether transformers loads the source's files as they are."""
    has_class = CONFIG in tokenizer.files and tokenizer.kind in ("sentencepiece", "vocab+merges")
    return has_class or JSON in tokenizer.files


def _copies(tokenizer: Tokenizer) -> Files:
    def copy(name: str, path: Path) -> bytes | Copy:
        if name == CONFIG and (public := _document(tokenizer, name)) != read_mapping(path):
            return to_json(public)
        if name in tokenizer.copied or (name == MODEL and sentencepiece_model.detect(path)):
            return Copy(str(path))
        content = path.read_bytes()
        cleaned = plain(content)
        return Copy(str(path)) if cleaned == content else cleaned

    return {name: copy(name, Path(path)) for name, path in tokenizer.files.items()}


def _beyond_model(tokenizer: Tokenizer) -> int:
    """How many ids the other files add to those of tokenizer.model."""
    alone = load(Tokenizer(files={MODEL: tokenizer.files[MODEL]})).vocabulary
    return max(0, tokenizer.size - len(alone.tokens if alone else ()))


def _document(tokenizer: Tokenizer, name: str) -> dict[str, Any]:
    return without_private(read_mapping(Path(tokenizer.files[name]))) if name in tokenizer.files else {}


def _names(vocabulary: Vocabulary, bos: int | None, eos: int | None, pad: int | None = None) -> dict[str, str]:
    roles = {"bos_token": bos, "eos_token": eos, "pad_token": pad}
    # transformers makes any token named here special, which would change how text is split.
    return {
        key: vocabulary.tokens[index]
        for key, index in roles.items()
        if index is not None and index < len(vocabulary.tokens) and vocabulary.types[index] != NORMAL
    }


def _config(tokenizer: Tokenizer, contents: Contents, vocabulary: Vocabulary) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tokenizer_class": _GENERIC_CLASS,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **_names(vocabulary, tokenizer.ids.bos, tokenizer.ids.eos, tokenizer.ids.pad),
    }
    if vocabulary.unknown is not None:
        config["unk_token"] = vocabulary.tokens[vocabulary.unknown]
    if contents.templates.keys() - {DEFAULT_TEMPLATE}:
        config["chat_template"] = [{"name": name, "template": text} for name, text in contents.templates.items()]
    elif contents.templates:
        config["chat_template"] = contents.templates[DEFAULT_TEMPLATE]
    return config | _document(tokenizer, CONFIG)


def _lacks_stops(tokenizer: Tokenizer, contents: Contents) -> bool:
    """Whether some stop id is stated by the model's config alone."""
    return not set(tokenizer.ids.stops) <= set(contents.ids(TokenIds()).stops)


def _every_stop(tokenizer: Tokenizer, contents: Contents) -> Files:
    """For a target whose own config has no place for stop ids."""
    embedded = tokenizer.kind == "gguf" and tokenizer.ids.stops
    return {GENERATION: _generation_config(tokenizer)} if embedded or _lacks_stops(tokenizer, contents) else {}


def _generation_config(tokenizer: Tokenizer) -> bytes:
    ids = tokenizer.ids
    known = {key: index for key, index in (("bos_token_id", ids.bos), ("pad_token_id", ids.pad)) if index is not None}
    stops = ids.stops if len(ids.stops) > 1 else ids.stops[0]
    return to_json(known | _document(tokenizer, GENERATION) | {"eos_token_id": stops})
