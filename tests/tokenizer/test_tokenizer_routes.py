"""Verification raises no alarm on what the exports write, by any route."""

import pytest

from ckptflow.tokenizer import TokenIds

TARGETS = ["hf", "litgpt", "lit-llama", "meta", "gguf"]
SOURCES = ["gpt-2", "llama-bpe", "golden", "sentencepiece", "metaspace", "gemma", "tiktoken", "tekken.json", "pair"]


def convert(bench, tokenizer, target):
    """Only an hf result has a config with ids."""
    stated = tokenizer.ids if tokenizer.stated == TokenIds() else tokenizer.stated
    return bench.describe(bench.convert(tokenizer, target), stated if target == "hf" else TokenIds())


@pytest.mark.parametrize("first", TARGETS)
@pytest.mark.parametrize("name", SOURCES)
def test_no_route_raises_an_alarm_or_needs_a_note(bench, name, first):
    source = bench.describe(bench.source(name), TokenIds(stops=(7,)), 900)
    middle = convert(bench, source, first)
    assert bench.compare(source, middle, first) == ([], [])
    for second in ("hf", "litgpt", "meta", "gguf") if first == "gguf" else ("hf", "gguf"):
        assert bench.compare(middle, convert(bench, middle, second), second) == ([], []), second


@pytest.mark.parametrize("target", ["hf", "litgpt", "lit-llama"])
def test_a_unigram_model_passes_where_it_converts(bench, target):
    source = bench.describe(bench.source("unigram"))
    assert bench.compare(source, convert(bench, source, target), target) == ([], [])


def test_a_default_id_beyond_the_embedding_is_no_alarm(bench):
    folder, stated = bench.source("gpt-2"), TokenIds(50256, (50256,))
    assert bench.compare(bench.describe(folder, stated, 900), bench.describe(folder, stated)) == ([], [])


def test_what_a_format_has_no_place_for_is_a_note(bench):
    folder, bare = bench.source("sentencepiece"), bench.source("sentencepiece")
    bench.edit(folder / "tokenizer_config.json", chat_template="{{ messages }}", add_bos_token=False)
    bench.edit(folder / "added_tokens.json", new=320)
    source = bench.describe(folder, TokenIds(stops=(5, 6, 7, 8, 9, 10, 11)))
    failures, notes = bench.compare(source, bare, "meta")
    assert (failures, len(notes)) == ([], 4)
    assert bench.compare(source, convert(bench, source, "gguf"), "gguf") == ([], ["stop ids have no place here: 11"])


def test_an_absent_tokenizer_is_a_note(bench):
    present, absent = bench.source("gpt-2"), bench.new_folder()
    for pair in ((present, absent), (absent, present)):
        failures, notes = bench.compare(*pair)
        assert not failures
        assert "has no tokenizer" in notes[-1]
