import json
from codecs import BOM_UTF8

import pytest
from support.tokenizers import BOS, CHAT_TEMPLATE, EOS, write_sentencepiece

from ckptflow.errors import RefusalError
from ckptflow.records.checkpoint import Copy
from ckptflow.tokenizer import TokenIds, export_gguf, export_hf, export_lit_llama, export_litgpt, export_meta


def ggml(export):
    return {key.removeprefix("tokenizer.ggml."): value for key, value in export.metadata.items()}


@pytest.mark.parametrize("name", ["real-smollm2", "golden", "pair"])
def test_hf_files_are_copied_and_nothing_is_added(bench, name):
    source = bench.source(name)
    export = export_hf(bench.describe(source))
    assert (export.files, export.notes) == ({path.name: Copy(str(path)) for path in source.iterdir()}, [])


@pytest.mark.parametrize("name", ["llama-bpe", "pair", "tiktoken"])
@pytest.mark.parametrize("export", [export_hf, export_litgpt, export_meta, lambda t: export_gguf(t, 900, None)])
def test_byte_order_marks_and_crlf_change_nothing(bench, name, export):
    def result():
        return {path.name: path.read_bytes() for path in bench.write(export(bench.describe(source))).iterdir()}

    source = bench.source(name)
    (source / "generation_config.json").write_text('{\n"eos_token_id": 599\n}')
    (source / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    clean = result()
    for path in source.iterdir():
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert result() == clean


@pytest.mark.parametrize("export", [export_hf, export_litgpt, export_lit_llama, export_meta])
def test_without_a_tokenizer_the_ids_still_travel(bench, export):
    result = export(bench.describe(bench.new_folder(), TokenIds(1, (2, 3))))
    assert json.loads(result.files.pop("generation_config.json")) == {"bos_token_id": 1, "eos_token_id": [2, 3]}
    assert not result.files
    assert "no tokenizer" in result.notes[0]


def test_a_stop_id_of_the_config_alone_joins_generation_config(bench):
    source = bench.source("golden")
    bench.edit(source / "generation_config.json", eos_token_id=2, temperature=0.5)
    written = json.loads(export_meta(bench.describe(source, TokenIds(stops=(2, 7)))).files["generation_config.json"])
    assert (written["eos_token_id"], written["temperature"]) == ([2, 7], 0.5)


def test_litgpt_gets_the_keys_that_it_reads(bench):
    def config(name):
        folder = bench.write(export_litgpt(bench.describe(bench.source(name))))
        return json.loads((folder / "tokenizer_config.json").read_text())

    assert config("real-gpt2") == {
        "model_max_length": 1024,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": EOS,
    }
    assert config("llama-bpe").items() >= {"add_bos_token": True, "bos_token": BOS}.items()
    assert config("sentencepiece").items() >= {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}.items()


def test_tokens_added_to_sentencepiece_are_kept_or_noted(bench):
    source = bench.source("golden")
    bench.edit(source / "added_tokens.json", **{"<new>": 320})
    tokenizer = bench.describe(source)
    assert "1 added tokens" in export_lit_llama(tokenizer).notes[0]
    assert b"<new>" in export_litgpt(tokenizer).files["tokenizer.json"]
    assert ggml(export_gguf(tokenizer, 321, None))["tokens"][320] == "<new>"


@pytest.mark.parametrize(("name", "export"), [("gpt-2", export_meta), ("tiktoken", export_lit_llama)])
def test_an_unusable_tokenizer_is_carried_along(bench, name, export):
    result = export(bench.describe(bench.source(name)))
    assert "tokenizer.json" in result.files
    assert "tokenizer.model" not in result.files
    assert "cannot use" in result.notes[0]


def test_merges_out_of_rank_order_are_not_written_as_tiktoken(bench):
    path = bench.source("llama-bpe") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    bench.edit(path, model=model | {"merges": model["merges"][::-1]})
    assert "tokenizer.model" not in export_meta(bench.describe(path.parent)).files


def test_gguf_pads_with_distinct_tokens_and_holds_three_stop_ids(bench):
    export = export_gguf(bench.describe(bench.source("smollm"), TokenIds(stops=(5, 6, 7), pad=4)), 610, None)
    keys = ggml(export)
    assert (len(set(keys["tokens"])), keys["token_type"][597:]) == (610, [1, 3, 3] + [5] * 10)
    assert [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom", "padding")] == [598, 599, 5, 6, 4]
    assert (keys["pre"], keys["add_bos_token"], keys["tokenizer.chat_template"]) == ("smollm", False, CHAT_TEMPLATE)
    assert export.notes == ["GGUF holds 3 stop ids; left out: 7"]


def test_gguf_passes_through_with_a_rule_that_we_do_not_know(bench):
    first = export_gguf(bench.describe(bench.source("gpt-2")), 610, "falcon")
    tokenizer = bench.describe(bench.write(first))
    assert (tokenizer.kind, tokenizer.size) == ("gguf", 600)
    assert export_gguf(tokenizer, 610, None) == first
    with pytest.raises(RefusalError, match=r"falcon.*`tokenizer`"):
        export_hf(tokenizer)


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}},
        {"normalizer": {"type": "Lowercase"}},
    ],
)
def test_gguf_refuses_an_unknown_rule_unless_it_is_named(bench, change):
    source = bench.source("gpt-2")
    bench.edit(source / "tokenizer.json", **change)
    with pytest.raises(RefusalError, match="override `pre_tokenizer`"):
        export_gguf(bench.describe(source), 600, None)
    assert ggml(export_gguf(bench.describe(source), 600, "falcon"))["pre"] == "falcon"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "unigram"}, "unigram"),
        ({"byte_fallback": False}, "byte pieces"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalises"),
        ({"remove_extra_whitespaces": True}, "removes spaces"),
    ],
)
def test_gguf_refuses_what_llama_cpp_would_tokenize_otherwise(bench, options, cause):
    source = bench.new_folder()
    write_sentencepiece(source, **options)
    with pytest.raises(RefusalError, match=cause):
        export_gguf(bench.describe(source), 320, None)


def test_gguf_needs_a_tokenizer(bench):
    with pytest.raises(RefusalError, match="`tokenizer` setting"):
        export_gguf(bench.describe(bench.new_folder()), 320, None)
