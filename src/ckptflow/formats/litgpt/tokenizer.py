"""What LitGPT is given of a tokenizer.

It takes ids from tokenizer.json or tokenizer.model alone, and only the BOS and the EOS from tokenizer_config.json.
"""

from typing import Any

from ckptflow.errors import RefusalError, some
from ckptflow.formats.hf import tokenizer as hf
from ckptflow.formats.litgpt import prompt_style
from ckptflow.formats.meta.tokenizer import model_alone
from ckptflow.plan.index import Index
from ckptflow.records.documents import to_json
from ckptflow.tokenizer import Export, Tokenizer, json_writer
from ckptflow.tokenizer.description import CONFIG, JSON, MODEL
from ckptflow.tokenizer.reading import Contents
from ckptflow.tokenizer.side_files import TRUE_BOS
from ckptflow.tokenizer.vocabulary import CONTROL, UNKNOWN, Vocabulary


def export(index: Index) -> Export:
    tokenizer = index.tokenizer
    contents = hf.contents_of(index)
    vocabulary = contents.vocabulary
    files = hf.folder_files(tokenizer, contents) | hf.every_stop(tokenizer, contents)
    if vocabulary is None:
        return Export(files, notes=[hf.absence(tokenizer)])
    if vocabulary.splits_special_tokens:
        raise RefusalError(
            f"{tokenizer.files[CONFIG]}: LitGPT would give other token ids, as it ignores split_special_tokens; "
            "convert to hf, or remove that setting"
        )
    if tokenizer.kind == "tokenizer.json":
        files |= {JSON: amended} if (amended := json_writer.amend(vocabulary)) else {}
    elif JSON not in files and not (MODEL in files and _model_suffices(tokenizer, contents, vocabulary)):
        files[JSON] = json_writer.write(vocabulary, tokenizer.ids)
    style = prompt_style.choose(index, vocabulary, has_template=bool(contents.templates))
    config = _config(tokenizer, contents, vocabulary) | _stand_in_bos(tokenizer, contents, vocabulary, style.prompt)
    if config != hf.stated_config(tokenizer):
        files[CONFIG] = to_json(config)
    notes = [f"{clash}; the result follows the flag" for clash in contents.disagreements] + style.notes
    if contents.templates and (others := [name for stop in tokenizer.ids.stops[1:] if (name := vocabulary.name(stop))]):
        notes.append(f"LitGPT's generate() stops only at {vocabulary.name(tokenizer.ids.eos)}, not at {some(others)}")
    if vocabulary.add_eos:
        notes.append("LitGPT puts no EOS after a text unless it is called with eos=True")
    return Export(files | style.files, notes=notes + hf.rowless_notes(index, vocabulary))


def _model_suffices(tokenizer: Tokenizer, contents: Contents, vocabulary: Vocabulary) -> bool:
    """From tokenizer.model, LitGPT takes the special tokens of a chat prompt for ordinary text."""
    alone = model_alone(tokenizer)
    is_same = (alone.tokens, alone.space_prefix, alone.ids.eos) == (
        vocabulary.tokens,
        vocabulary.space_prefix,
        tokenizer.ids.eos,
    )
    return is_same and not contents.templates


def _config(tokenizer: Tokenizer, contents: Contents, vocabulary: Vocabulary) -> dict[str, Any]:
    stated = hf.stated_config(tokenizer)
    config = dict(stated) if hf.is_loadable(tokenizer) and stated else hf.built_config(tokenizer, contents, vocabulary)
    if not stated.get("tokenizer_class"):
        # LitGPT keeps the spaces between streamed pieces only for a class of this name.
        is_llama = vocabulary.scheme == "pieces" and vocabulary.space_prefix
        is_plain = not (vocabulary.unigram or vocabulary.normalizers)
        config["tokenizer_class"] = "LlamaTokenizer" if is_llama and is_plain else hf.GENERIC_CLASS
    ids = tokenizer.ids
    for key, name in hf.token_names(vocabulary, bos=ids.bos if vocabulary.add_bos else None, eos=ids.eos).items():
        stated_token = config.get(key)
        if name != (stated_token.get("content") if isinstance(stated_token, dict) else stated_token):
            config[key] = name
    adds_bos = vocabulary.add_bos or vocabulary.long_prefix[:1] == (ids.bos,)
    if config.get("add_bos_token", config["tokenizer_class"] == "LlamaTokenizer") != adds_bos:
        config["add_bos_token"] = adds_bos
    # Fine-tuning copies this file, and no file that holds a template alone.
    return config | hf.template_entry(contents.templates)


def _stand_in_bos(tokenizer: Tokenizer, contents: Contents, vocabulary: Vocabulary, prompt: str) -> dict[str, str]:
    """Unless it adds a BOS, LitGPT removes one from the start of a prompt, where SmolLM2's style needs it."""
    bos = vocabulary.name(tokenizer.ids.bos)
    is_used_by_name = any("bos_token" in template for template in contents.templates.values())
    if bos is None or vocabulary.add_bos or not prompt.startswith(bos) or is_used_by_name:
        return {}
    others = (token for token in vocabulary.of_type(UNKNOWN, CONTROL) if token != bos)
    return next(({"bos_token": other, TRUE_BOS: bos} for other in others), {})
