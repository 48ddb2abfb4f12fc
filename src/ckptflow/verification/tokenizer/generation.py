"""Compares where generation stops, and the defaults that it samples with."""

from collections.abc import Iterator, Sequence
from math import isclose
from typing import Any, NamedTuple

from ckptflow.errors import some
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer import TokenIds, Tokenizer, llama_cpp
from ckptflow.tokenizer.description import GENERATION, MODEL
from ckptflow.tokenizer.generation import PREFIX, SAMPLING, is_id, is_setting
from ckptflow.verification.tokenizer.folder import document
from ckptflow.verification.tokenizer.reading import Finding, Reading


class Opened(NamedTuple):
    """One of the two models."""

    tokenizer: Tokenizer
    reading: Reading | None
    gguf_keys: dict[str, Any]  # those that are no arrays; empty for other formats

    @property
    def is_bare(self) -> bool:
        """Whether this is a format with no place for more than tokenizer.model."""
        return self.tokenizer.files.keys() <= {MODEL} and not self.gguf_keys and self.tokenizer.stated == TokenIds()

    def generation_ids(self, role: str) -> list[int]:
        return _as_ids(document(self.tokenizer.files, GENERATION).get(f"{role}_token_id"))

    def stops(self, rows: int) -> list[int]:
        """Every id that some file names as one."""
        reading = self.reading
        own = [*_as_ids(reading.roles.get("eos")), *reading.after, *reading.stops] if reading else []
        named = [*own, *self.generation_ids("eos"), *self.tokenizer.stated.stops]
        return [stop for stop in dict.fromkeys(named) if 0 <= stop < rows]

    def obeyed_stops(self, rows: int) -> list[int]:
        if GENERATION in self.tokenizer.files:
            return [stop for stop in self.generation_ids("eos") if 0 <= stop < rows]
        has_config = self.tokenizer.stated != TokenIds() and not self.gguf_keys
        return [stop for stop in self.tokenizer.stated.stops if stop < rows] if has_config else self.stops(rows)


def _as_ids(value: Any) -> list[int]:
    return [] if value is None else [int(index) for index in (value if isinstance(value, list) else [value])]


def _known_to_llama_cpp(reading: Reading | None) -> list[int]:
    return llama_cpp.stops({text: token.id for text, token in reading.added.items()}, {}) if reading else []


def compare_stops(source: Opened, converted: Opened, rows: int) -> Iterator[Finding]:
    expected, obeyed = source.stops(rows), source.obeyed_stops(rows)
    if source.reading:  # of the stops that llama.cpp adds, a chat needs those that end its turns
        templates, tokens = "".join(source.reading.templates.values()), source.reading.tokens
        ending_turns = [stop for stop in source.reading.stops_by_name if f"{tokens[stop]}" in templates]
        expected, obeyed = expected + ending_turns, obeyed + ending_turns
    by_name = converted.reading.stops_by_name if converted.reading else ()
    stated = converted.stops(rows)
    lost = [stop for stop in expected if stop not in (*stated, *by_name)]
    if converted.gguf_keys:
        is_full = all(f"tokenizer.ggml.{key}" in converted.gguf_keys for key in llama_cpp.STOP_KEYS)
        required = [] if is_full else expected
    elif converted.tokenizer.stated == TokenIds():  # its config holds no ids
        required = [] if converted.is_bare else obeyed
    elif converted.reading:  # a tiktoken file has stops of its own, which the model's generation config overrules
        overruled = source.reading.stops if source.reading and GENERATION in source.tokenizer.files else ()
        required = [stop for stop in expected if stop in obeyed or stop not in overruled]
    else:
        required = [*obeyed, *source.tokenizer.stated.stops]
    if missing := [stop for stop in lost if stop in required]:
        yield Finding(f"stop ids are lost: {some(missing)}")
    elif lost:
        yield Finding(f"stop ids have no place here: {some(lost)}", fails=False)
    if ignored := [stop for stop in obeyed if stop not in (*converted.obeyed_stops(rows), *by_name, *lost)]:
        yield Finding(f"generation would not stop at {some(ignored)}, as {GENERATION} does not list it")
    customary = _known_to_llama_cpp(source.reading or converted.reading)
    if gained := [stop for stop in stated if stop not in (*expected, *customary)]:
        # Without a tokenizer, the source may not have had the place to state them.
        yield Finding(f"stop ids that the source does not state: {some(gained)}", bool(expected and source.reading))


def compare_roles(source: Opened, converted: Opened, rows: int) -> Iterator[Finding]:
    """Chat templates write the tokens that are named as BOS and EOS."""
    assert source.reading is not None
    assert converted.reading is not None
    stated = source.tokenizer.stated
    stops = [*source.generation_ids("eos")[:1], *stated.stops[:1], *source.reading.stops[:1]]
    customary = _known_to_llama_cpp(source.reading)
    unnamed: dict[str, Sequence[int | None]] = {
        "bos": [*source.generation_ids("bos"), stated.bos, *source.stops(rows), *customary, *source.reading.before],
        "eos": [*stops, *customary],
    }
    around = {"bos": source.reading.before[:1], "eos": source.reading.after[:1]}
    for role in ("bos", "eos", "pad"):
        named, found = source.reading.roles.get(role), converted.reading.roles.get(role)
        if named is not None and named < rows:
            is_ordinary = source.reading.tokens[named] not in source.reading.added  # transformers cannot name it
            is_optional = (
                role == "pad"
                or is_ordinary
                or converted.is_bare
                or (role == "bos" and named == source.reading.roles.get("eos") and not source.reading.templates)
            )
            is_right = found in (named, *around.get(role, ())) or (found is None and is_optional)
        else:
            is_right = found is None or role == "pad" or found in unnamed[role] or not source.stops(rows)
        if not is_right:
            yield Finding(f"the tokenizer's {role}_token is id {found}; the source's is {named}", not converted.is_bare)


def _settings(model: Opened) -> dict[str, Any]:
    if GENERATION in model.tokenizer.files:
        stated = without_private(document(model.tokenizer.files, GENERATION))
        return {key: value for key, value in stated.items() if is_setting(key) and value is not None}
    return {
        name: model.gguf_keys[PREFIX + key] for name, (key, _) in SAMPLING.items() if PREFIX + key in model.gguf_keys
    }


def _is_greedy(settings: dict[str, Any]) -> bool:
    return settings.get("do_sample") is False or settings.get("temperature") == 0


def compare_settings(source: Opened, converted: Opened, format: str) -> Iterator[Finding]:
    expected, found = _settings(source), _settings(converted)
    has_file = [GENERATION in model.tokenizer.files for model in (source, converted)]
    if all(has_file):
        yield from _compare_files(source, converted, format)
    elif has_file[0] and not converted.gguf_keys:
        has_room = (format == "hf" and source.reading is None) or converted.tokenizer.files.keys() - {MODEL}
        yield Finding(f"the source's {GENERATION} is lost", bool(has_room))
    elif _is_greedy(expected) and _is_greedy(found):
        return
    elif expected and _is_greedy(found):
        yield Finding("sampling defaults differ from the source's: the converted model is greedy")
    elif shared := [name for name in SAMPLING if name in expected]:
        kept = [name for name in shared if name in found]
        if changed := [name for name in kept if not _is_close(expected[name], found[name])]:
            yield Finding(f"sampling defaults differ from the source's: {some(changed)}")
        if lost := [name for name in shared if name not in kept]:
            fails = not converted.gguf_keys and not converted.is_bare  # llama.cpp's converter long wrote none
            yield Finding(f"sampling defaults are lost: {some(lost)}", fails)


def _is_close(expected: Any, found: Any) -> bool:
    """GGUF holds float32, and any top_k up to 0 switches it off."""
    try:
        return isclose(max(float(expected), 0), max(float(found), 0), rel_tol=1e-6)
    except (TypeError, ValueError):
        return bool(expected == found)


def _compare_files(source: Opened, converted: Opened, format: str) -> Iterator[Finding]:
    def values(model: Opened) -> dict[str, Any]:
        stated = document(model.tokenizer.files, GENERATION)
        # A format without a config of its own gathers the ids here.
        ids = {key: _as_ids(value) for key, value in stated.items() if is_id(key) and value is not None}
        return _settings(model) | (ids if format == "hf" else {})

    expected, found = values(source), values(converted)
    changed = sorted(key for key in expected.keys() | found.keys() if expected.get(key) != found.get(key))
    uses_cache = [
        document(model.tokenizer.files, GENERATION).get("use_cache") is not False for model in (source, converted)
    ]
    if changed := changed + (["use_cache"] if uses_cache == [True, False] else []):
        yield Finding(f"{GENERATION} differs from the source's in: {some(changed)}")
