"""Opens both tokenizers, and decides what must be equal between them."""

import filecmp
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.records.documents import read_mapping
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer import Tokenizer
from ckptflow.tokenizer import description as names
from ckptflow.tokenizer.reading import forget
from ckptflow.tokenizer.side_files import with_true_bos
from ckptflow.tokenizer.text import plain
from ckptflow.verification.tokenizer import folder, gguf, ids, programs
from ckptflow.verification.tokenizer.generation import Opened, compare_roles, compare_settings, compare_stops
from ckptflow.verification.tokenizer.reading import Finding, Reading

_DOCUMENTS = (names.CONFIG, names.SPECIAL_TOKENS, names.PROCESSOR_TEMPLATE, *names.MODEL_OWN)


def open_tokenizer(tokenizer: Tokenizer, reader: Callable[[Tokenizer], Reading | None] = folder.read) -> Opened:
    forget()
    keys = gguf.read_keys(tokenizer.gguf) if tokenizer.gguf else {}
    reading = gguf.read(tokenizer.embedded_in, keys) if tokenizer.embedded_in else reader(tokenizer)
    return Opened(tokenizer, reading, {key: value for key, value in keys.items() if not isinstance(value, list)})


def compare_tokenizers(
    source: Tokenizer, converted: Tokenizer, rows: int, format: str = "hf"
) -> tuple[list[str], list[str]]:
    """The failures, and notes on what could not be compared or held. `format` is the converted model's."""
    findings = list(_compare(source, converted, rows, format))
    return [f.message for f in findings if f.fails], [f.message for f in findings if not f.fails]


def _content(name: str, path: str) -> object:
    if name not in _DOCUMENTS:
        return plain(Path(path).read_bytes())
    stated = with_true_bos(without_private(read_mapping(Path(path))))
    return {key: value for key, value in stated.items() if (name, key) != (names.GENERATION, "use_cache")}


def _is_same(name: str, first: str, second: str) -> bool:
    filecmp.clear_cache()  # it trusts sizes and times
    return filecmp.cmp(first, second, shallow=False) or _content(name, first) == _content(name, second)


def compare_copies(source: Tokenizer, converted: Mapping[str, str]) -> Iterator[str]:
    """For a tokenizer that we do not read, the content of its files is all there is to compare."""
    for name in [name for name in source.files if source.verbatim or name != names.GENERATION]:  # it may gain stops
        if name not in converted:
            yield f"the tokenizer's {name} is lost"
        elif not _is_same(name, source.files[name], converted[name]):
            yield f"the tokenizer's {name} differs from the source's"


def _is_copy(source: Tokenizer, converted: Tokenizer, *may_gain: str) -> bool:
    same_names = converted.files.keys() - source.files.keys() <= {names.GENERATION, *may_gain}
    return same_names and not (source.gguf or converted.gguf) and not any(compare_copies(source, converted.files))


def _compare(source: Tokenizer, converted: Tokenizer, rows: int, format: str) -> Iterator[Finding]:
    if source.verbatim:
        yield from map(Finding, compare_copies(source, converted.files))
        return
    converted = replace(converted, stated=names.merge_ids(converted.stated, rows=rows))
    is_copy = format != "litgpt" and not source.processor and _is_copy(source, converted)
    expected = open_tokenizer(source)
    # A tokenizer.json that was built, and not copied, must be right for transformers without the flags.
    is_built = format == "hf" and names.JSON not in source.files
    reader = programs.read_as_litgpt if format == "litgpt" else partial(folder.read, as_transformers=is_built)
    try:
        found = expected._replace(tokenizer=converted) if is_copy else open_tokenizer(converted, reader)
    except InputError as error:
        yield Finding(str(error))
        return
    yield from compare_stops(expected, found, rows)
    yield from compare_settings(expected, found, format)
    if expected.reading is None and source.copied and converted.copied:
        yield from map(Finding, compare_copies(source, converted.files))
    elif expected.reading is None or found.reading is None:
        side = "source" if expected.reading is None else "converted model"
        yield Finding(f"the {side} has no tokenizer, so none was compared", fails=False)
    elif not is_copy:
        findings = [*compare_roles(expected, found, rows), *_compare_contents(expected, found, rows, format)]
        yield from findings
        is_for_transformers = format == "hf" and converted.files and not found.is_bare
        if (
            is_for_transformers
            and not any(f.fails for f in findings)
            and not _is_copy(source, converted, names.TEMPLATE)
        ):
            texts = [*ids.PROBES, *ids.added_texts(expected.reading, found.reading, rows, is_exact=True)]
            yield from programs.compare_in_transformers(source, converted, texts, expected.reading)
    if format == "litgpt" and names.PROMPT_STYLE in source.files:
        style = replace(source, files={names.PROMPT_STYLE: source.files[names.PROMPT_STYLE]})
        yield from map(Finding, compare_copies(style, converted.files))


def _compare_templates(expected: dict[str, str], found: dict[str, str], has_room: bool) -> Iterator[Finding]:
    for name in sorted(expected.keys() | found.keys()):
        if name not in found:
            yield Finding(f"the chat template {name!r} {'is lost' if has_room else 'has no place here'}", has_room)
        elif name not in expected:
            yield Finding(f"the chat template {name!r} is not from the source", fails=False)
        elif found[name] != expected[name]:
            yield Finding(f"the chat template {name!r} differs from the source's")


def _compare_frames(source: Reading, converted: Reading, format: str, has_room: bool) -> Iterator[Finding]:
    prefix = "".join(source.tokens[index] or "" for index in source.before if index < len(source.tokens))
    is_in_template = len(source.before) > 1 and prefix in "".join(source.templates.values())
    if converted.before != source.before:
        message = (
            f"the tokenizer puts {[*converted.before]} before each text (BOS); the source's puts {[*source.before]}"
        )
        yield Finding(message, has_room and not (format == "gguf" and is_in_template and not converted.before))
    if converted.after != source.after and format != "litgpt":  # which leaves the EOS to its caller
        message = f"the tokenizer puts {[*converted.after]} after each text (EOS); the source's puts {[*source.after]}"
        yield Finding(message, has_room)
    # transformers sets these anew for each call; other programs obey the file.
    for name, limit in converted.limits.items():
        if format == "litgpt" or limit != source.limits.get(name):
            yield Finding(f"the tokenizer has {name} switched on, which changes the length of prompts")


def _compare_contents(source: Opened, converted: Opened, rows: int, format: str) -> Iterator[Finding]:
    expected, found, has_room = source.reading, converted.reading, not converted.is_bare
    assert expected is not None
    assert found is not None
    yield from _compare_templates(expected.templates, found.templates, has_room)
    yield from _compare_frames(expected, found, "gguf" if converted.gguf_keys else format, has_room)
    size = rows if converted.gguf_keys else max(len(expected.tokens), len(found.tokens))
    if difference := ids.vocabulary_difference(expected, found, size, with_added=has_room):
        yield Finding(difference)
        return
    if has_room:
        yield from ids.compare_added(expected, found, size, has_gguf=bool(source.gguf_keys or converted.gguf_keys))
    elif lost := expected.added.keys() - found.added.keys():
        yield Finding(f"{len(lost)} added tokens have no place here", fails=False)
    is_exact = names.JSON in source.tokenizer.files and names.JSON in converted.tokenizer.files
    texts = ids.plain_texts(expected, found, is_exact=is_exact)
    yield from ids.compare_encoding(expected, found, texts + ids.added_texts(expected, found, size, is_exact=is_exact))
    yield from _compare_model_file(source.tokenizer, converted.tokenizer, expected)


def _compare_model_file(source: Tokenizer, converted: Tokenizer, expected: Reading) -> Iterator[Finding]:
    """lit-llama and Meta's code read tokenizer.model, whatever lies beside it."""
    if not converted.files.keys() >= {names.MODEL, names.JSON}:
        return
    path, original = converted.files[names.MODEL], source.files.get(names.MODEL)
    if original and Path(original).read_bytes() == Path(path).read_bytes():
        return
    found = folder.read_vocabulary({names.MODEL: path}, folder.Settings({}), source.scaled_rope)
    assert found is not None
    if difference := ids.vocabulary_difference(expected, found, len(found.tokens), with_added=False):
        findings = [Finding(difference)]
    else:
        findings = [*ids.compare_encoding(expected, found, ids.plain_texts(expected, found, is_exact=False))]
    yield from (finding._replace(message=f"{names.MODEL}: {finding.message}") for finding in findings)
