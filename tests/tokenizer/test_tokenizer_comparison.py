import json

import pytest
from support.tokenizers import STYLES, write_byte_bpe, write_sentencepiece

from ckptflow.tokenizer import TokenIds, export_gguf, export_hf, export_lit_llama, export_litgpt, export_meta
from ckptflow.verification.tokenizer import compare_tokenizers

ROWS = 900
EXPORTS = {
    "hf": export_hf,
    "llmc": export_hf,
    "litgpt": export_litgpt,
    "lit-llama": export_lit_llama,
    "meta": export_meta,
    "gguf": lambda tokenizer: export_gguf(tokenizer, ROWS, None),
}


def convert(bench, tokenizer, target):
    """Only an hf result has a config with ids."""
    stated = tokenizer.ids if tokenizer.stated == TokenIds() else tokenizer.stated
    return bench.describe(bench.write(EXPORTS[target](tokenizer)), stated if target == "hf" else TokenIds())


@pytest.mark.parametrize("first", EXPORTS)
@pytest.mark.parametrize("name", [*STYLES, "golden", "sentencepiece", "metaspace", "tiktoken", "pair"])
def test_no_route_raises_an_alarm_or_needs_a_note(bench, name, first):
    source = bench.describe(bench.source(name), TokenIds(stops=(7,)), ROWS)
    middle = convert(bench, source, first)
    assert compare_tokenizers(source, middle, ROWS) == ([], [])
    for second in ("hf", "litgpt", "meta", "gguf"):
        assert compare_tokenizers(middle, convert(bench, middle, second), ROWS) == ([], []), second


@pytest.mark.parametrize("name", ["real-gpt2", "real-smollm2"])
def test_real_tokenizers_pass_as_gguf(bench, name):
    source = bench.describe(bench.source(name))
    converted = bench.describe(bench.write(export_gguf(source, source.size, None)))
    assert compare_tokenizers(source, converted, source.size) == ([], [])


@pytest.mark.parametrize("target", ["hf", "litgpt", "lit-llama"])
def test_a_unigram_model_passes_where_it_converts(bench, target):
    source = bench.describe(bench.source("unigram"))
    assert compare_tokenizers(source, convert(bench, source, target), ROWS) == ([], [])


def test_a_default_id_beyond_the_embedding_is_no_alarm(bench):
    folder, stated = bench.source("gpt-2"), TokenIds(50256, (50256,))
    assert compare_tokenizers(bench.describe(folder, stated, ROWS), bench.describe(folder, stated), ROWS) == ([], [])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer_config.json", {"chat_template": "{{ other }}"}, "template 'default' differs"),
        ("tokenizer_config.json", {"chat_template": None}, "template 'default' is lost"),
        ("generation_config.json", {"eos_token_id": 599}, "generation would not stop at 7"),
        ("generation_config.json", {"eos_token_id": None}, "generation would not stop at 599, 7"),
        ("tokenizer.json", {"post_processor": None}, "BOS"),
        ("tokenizer.json", {"added_tokens": []}, "added tokens differ"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "token ids differ"),
        ("added_tokens.json", {"far": ROWS}, "901 ids"),
    ],
)
def test_a_changed_hf_file_fails(bench, file, change, message):
    source, converted, stated = bench.source("llama-bpe"), bench.source("llama-bpe"), TokenIds(stops=(599, 7))
    for folder in (source, converted):
        bench.edit(folder / "generation_config.json", eos_token_id=[599, 7])
    bench.edit(converted / file, **change)
    failures, _ = compare_tokenizers(bench.describe(source, stated), bench.describe(converted, stated), ROWS)
    assert message in "\n".join(failures)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("smollm", "pre", lambda _: "gpt-2", "pre-tokenizer is gpt-2"),
        ("smollm", "pre", lambda _: None, "pre-tokenizer is not named"),
        ("smollm", "merges", lambda merges: merges[:-1], "merges differ"),
        ("smollm", "tokens", lambda tokens: [tokens[1], tokens[0], *tokens[2:]], "id 0 is"),
        ("smollm", "add_bos_token", lambda _: True, "BOS"),
        ("smollm", "eot_token_id", lambda _: None, "stop ids are lost: 7"),
        ("tiktoken", "merges", lambda merges: merges[::-1], "token ids differ"),
        ("golden", "scores", lambda _: None, "scores differ"),
        ("golden", "add_space_prefix", lambda _: False, "token ids differ"),
    ],
)
def test_a_changed_gguf_key_fails(bench, name, key, change, message):
    source = bench.describe(bench.source(name), TokenIds(stops=(7,)))
    export = export_gguf(source, ROWS, None)
    if (value := change(export.metadata.pop(f"tokenizer.ggml.{key}"))) is not None:
        export.metadata[f"tokenizer.ggml.{key}"] = value
    failures, _ = compare_tokenizers(source, bench.describe(bench.write(export)), ROWS)
    assert message in "\n".join(failures)


def test_another_tokenizer_of_the_same_size_fails(bench):
    first, second = bench.new_folder(), bench.new_folder()
    write_byte_bpe(first, 270)
    write_byte_bpe(second, 270, seed=1)
    assert "vocabulary differs" in compare_tokenizers(bench.describe(first), bench.describe(second), 270)[0][0]


def test_a_wrong_tokenizer_model_beside_the_right_tokenizer_json_fails(bench):
    source = bench.describe(bench.source("metaspace"))
    converted = bench.write(export_lit_llama(source))
    write_sentencepiece(converted)
    assert compare_tokenizers(source, bench.describe(converted), ROWS)[0][0].startswith("tokenizer.model: ")


def test_an_override_is_checked_by_its_ids_or_noted(bench):
    folder = bench.source("smollm")
    steps = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"]
    bench.edit(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [steps[0], *steps]})
    source = bench.describe(folder)

    def compare(override):
        return compare_tokenizers(source, bench.describe(bench.write(export_gguf(source, ROWS, override))), ROWS)

    assert compare("smollm") == ([], [])
    assert "token ids differ" in compare("gpt-2")[0][0]
    assert compare("falcon") == ([], ["text was not encoded, as ckptflow cannot reproduce the pre-tokenizer (falcon)"])


def test_what_a_format_has_no_place_for_is_a_note(bench):
    folder = bench.source("sentencepiece")
    bare = bench.describe(bench.source("sentencepiece"))
    bench.edit(folder / "tokenizer_config.json", chat_template="{{ messages }}", add_bos_token=False)
    bench.edit(folder / "added_tokens.json", new=320)
    source = bench.describe(folder, TokenIds(stops=(5, 6, 7)))
    failures, notes = compare_tokenizers(source, bare, ROWS)
    assert (failures, len(notes)) == ([], 4)
    assert compare_tokenizers(source, convert(bench, source, "gguf"), ROWS) == ([], ["stop ids have no place here: 2"])


def test_an_absent_tokenizer_is_a_note(bench):
    present, absent = bench.describe(bench.source("gpt-2")), bench.describe(bench.new_folder())
    for pair in ((present, absent), (absent, present)):
        failures, notes = compare_tokenizers(*pair, ROWS)
        assert not failures
        assert "has no tokenizer" in notes[-1]
