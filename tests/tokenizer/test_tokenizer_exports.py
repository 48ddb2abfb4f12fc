import json
from codecs import BOM_UTF8

import pytest
import tokenizers
from support.tokenizers import BOS, CHAT_TEMPLATE, EOS, write_sentencepiece

from ckptflow.errors import InputError, RefusalError
from ckptflow.records.checkpoint import Copy
from ckptflow.tokenizer import TokenIds, describe, describe_verbatim

SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.05}


def ggml(export):
    return {key.removeprefix("tokenizer.ggml."): value for key, value in export.metadata.items()}


@pytest.mark.parametrize("name", ["real-smollm2", "golden", "pair"])
def test_hf_files_are_copied_and_nothing_is_added(bench, name):
    source = bench.source(name)
    export = bench.export(source, "hf", 50_000)
    assert (export.files, export.notes) == ({path.name: Copy(str(path)) for path in source.iterdir()}, [])


@pytest.mark.parametrize("name", ["llama-bpe", "pair", "tiktoken"])
@pytest.mark.parametrize("target", ["hf", "litgpt", "meta", "gguf"])
def test_byte_order_marks_and_crlf_change_nothing(bench, name, target):
    def result():
        return {path.name: path.read_bytes() for path in bench.write(bench.export(source, target)).iterdir()}

    source = bench.source(name)
    (source / "generation_config.json").write_text('{\n"eos_token_id": 599\n}')
    (source / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    clean = result()
    for path in source.iterdir():
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert result() == clean


@pytest.mark.parametrize("target", ["hf", "litgpt", "lit-llama", "meta"])
def test_without_a_tokenizer_the_ids_still_travel(bench, target):
    result = bench.export(bench.describe(bench.new_folder(), TokenIds(1, (2, 3))), target)
    assert json.loads(result.files.pop("generation_config.json")) == {"bos_token_id": 1, "eos_token_id": [2, 3]}
    assert not result.files
    assert "no tokenizer" in result.notes[0]


def test_a_stop_id_of_the_config_alone_joins_generation_config(bench):
    source = bench.source("golden")
    bench.edit(source / "generation_config.json", eos_token_id=2, temperature=0.5)
    written = json.loads(
        bench.export(bench.describe(source, TokenIds(stops=(2, 7))), "meta").files["generation_config.json"]
    )
    assert (written["eos_token_id"], written["temperature"]) == ([2, 7], 0.5)


def test_litgpt_gets_the_keys_that_it_reads(bench):
    def config(name):
        folder = bench.write(bench.export(bench.source(name), "litgpt", 60_000))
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
    assert "1 added tokens" in bench.export(tokenizer, "lit-llama").notes[0]
    assert b"<new>" in bench.export(tokenizer, "litgpt").files["tokenizer.json"]
    assert ggml(bench.export(tokenizer, "gguf", 321))["tokens"][320] == "<new>"


@pytest.mark.parametrize(("name", "target"), [("gpt-2", "meta"), ("tiktoken", "lit-llama")])
def test_an_unusable_tokenizer_is_carried_along(bench, name, target):
    result = bench.export(bench.describe(bench.source(name)), target)
    assert "tokenizer.json" in result.files
    assert "tokenizer.model" not in result.files
    assert "cannot use" in result.notes[0]


def test_merges_out_of_rank_order_are_not_written_as_tiktoken(bench):
    path = bench.source("llama-bpe") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    bench.edit(path, model=model | {"merges": model["merges"][::-1]})
    assert "tokenizer.model" not in bench.export(path.parent, "meta").files


def test_gguf_pads_with_distinct_tokens(bench):
    export = bench.export(bench.describe(bench.source("smollm"), TokenIds(stops=(5, 6), pad=4)), "gguf", 610)
    keys = ggml(export)
    assert (len(set(keys["tokens"])), keys["token_type"][597:]) == (610, [1, 3, 3] + [5] * 10)
    assert [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom", "padding")] == [598, 599, 5, 6, 4]
    assert (keys["pre"], keys["add_bos_token"], keys["tokenizer.chat_template"]) == ("smollm", False, CHAT_TEMPLATE)
    assert export.notes == []


def test_gguf_passes_through_with_a_rule_that_we_do_not_know(bench):
    first = bench.export(bench.source("gpt-2"), "gguf", 610)
    first.metadata["tokenizer.ggml.pre"] = "falcon"
    tokenizer = bench.describe(bench.write(first))
    assert (tokenizer.kind, tokenizer.size) == ("gguf", 600)
    assert bench.export(tokenizer, "gguf", 610) == first
    with pytest.raises(RefusalError, match=r"falcon.*`tokenizer`"):
        bench.export(tokenizer, "hf")


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("tekken", "teken", "did you mean 'tekken'"),
        ("smollm", "gpt-2", "llama.cpp calls smollm"),
        ("smollm", "falcon", "llama.cpp calls smollm"),
        ("golden", "llama-bpe", "only to byte-level"),
    ],
)
def test_an_override_that_is_unknown_or_contradicts_the_tokenizer_is_refused(bench, name, override, message):
    source = bench.source(name)
    for folder in (source, bench.convert(source, "gguf")):
        with pytest.raises(InputError, match=message):
            bench.export(folder, "gguf", pre_tokenizer=override)


def test_an_override_may_give_another_name_of_the_same_rule(bench):
    assert ggml(bench.export(bench.source("smollm"), "gguf", pre_tokenizer="refact"))["pre"] == "refact"


@pytest.mark.parametrize("padding_type", [2, 4])
def test_padding_that_other_converters_typed_as_unknown_or_added(bench, padding_type):
    source = bench.source("golden")
    export = bench.export(source, "gguf", 330)
    export.metadata["tokenizer.ggml.token_type"][320:] = [padding_type] * 10
    converted = bench.write(export)
    assert bench.compare(source, converted, "gguf", 330) == ([], [])
    for target in ("hf", "lit-llama"):
        back = bench.convert(converted, target, 330)
        assert (bench.describe(back).size, bench.compare(converted, back, target, 330)) == (320, ([], []))


@pytest.mark.parametrize("target", ["hf", "litgpt", "gguf"])
def test_an_added_token_past_the_embedding_converts(bench, target):
    source = bench.source("gemma")
    bench.edit(source / "tokenizer_config.json", extra_special_tokens={"image_token": "<image_soft_token>"})
    export = bench.export(bench.describe(source, rows=600), target, 600)
    assert "no row for <image_soft_token>" in export.notes[-1]
    assert bench.compare(source, bench.write(export), target, 600) == ([], [])
    (source / "chat_template.jinja").write_text("<image_soft_token>")
    with pytest.raises(RefusalError, match="prompts use <image_soft_token>"):
        bench.export(source, "gguf", 600)


def test_glms_two_opening_tokens_need_a_template_that_writes_them(bench):
    source = bench.source("glm")
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(["[gMASK]", "<sop>"])
    specials = [("[gMASK]", 600), ("<sop>", 601)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[gMASK] <sop> $A", special_tokens=specials)
    tokenizer.save(str(source / "tokenizer.json"))
    with pytest.raises(RefusalError, match="several tokens before"):
        bench.export(source, "gguf")
    (source / "chat_template.jinja").write_text("[gMASK]<sop>{{ messages }}")
    export = bench.export(source, "gguf")
    assert (ggml(export)["add_bos_token"], bench.compare(source, bench.write(export), "gguf")[0]) == (False, [])
    assert "[gMASK]<sop>" in export.notes[0]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("target", ["gguf", "litgpt", "meta"])
def test_a_processors_template_travels(bench, file, target):
    source = bench.source("gpt-2")
    bench.edit(source / "tokenizer_config.json", chat_template=None)
    bench.edit(source / file, chat_template=CHAT_TEMPLATE)
    tokenizer = bench.describe(source, processor=str(source / file) if file.startswith("processor") else None)
    converted = bench.convert(tokenizer, target)
    assert bench.compare(tokenizer, converted, target) == ([], [])
    assert bench.export(converted, "gguf").metadata["tokenizer.chat_template"] == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("stated", "keys", "back"),
    [
        (SAMPLED, {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "penalty_repeat": 1.05}, SAMPLED),
        ({"do_sample": False, "temperature": 0.7}, {"temp": 0.0}, {"do_sample": False}),
        ({"temperature": 1}, {"temp": 1.0}, {"do_sample": True, "temperature": 1.0}),
    ],
)
def test_sampling_defaults_go_to_gguf_and_back(bench, stated, keys, back):
    from transformers import GenerationConfig

    source = bench.source("gpt-2")
    bench.edit(source / "generation_config.json", **stated, eos_token_id=599, num_beams=1)
    export = bench.export(source, "gguf")
    written = {key.removeprefix("general.sampling."): v for key, v in export.metadata.items() if "sampling" in key}
    assert (written, [*map(type, written.values())]) == (keys, [*map(type, keys.values())])
    assert export.notes == ["GGUF has no place for these settings of generation_config.json: num_beams"]
    result = bench.convert(converted := bench.write(export), "hf")
    assert json.loads((result / "generation_config.json").read_text()) == back | {
        "bos_token_id": 598,
        "eos_token_id": 599,
    }
    GenerationConfig.from_pretrained(result).validate(strict=True)
    assert bench.compare(source, converted, "gguf") == bench.compare(converted, result) == ([], [])


@pytest.mark.parametrize(
    ("target", "verbatim"), [("hf", True), ("hf", False), ("litgpt", False), ("meta", False), ("gguf", False)]
)
def test_nothing_private_and_no_training_leftover_is_written(bench, target, verbatim):
    source = bench.source("gpt-2")
    for name in ("generation_config", "tokenizer_config", "special_tokens_map", "chat_template"):
        bench.edit(source / f"{name}.json", token="SECRET", cache_dir="/home/SECRET/cache", more=["/home/SECRET/a"])
    bench.edit(source / "generation_config.json", use_cache=False, eos_token_id=599)
    files = {path.name: str(path) for path in source.iterdir()}
    tokenizer = describe_verbatim(files) if verbatim else describe(files, TokenIds(), None)
    converted = bench.convert(tokenizer, target)
    written = b"".join(path.read_bytes() for path in converted.iterdir())
    assert (b"SECRET" in written, b"use_cache" in written) == (False, False)
    assert bench.compare(tokenizer, converted, target) == ([], [])


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}},
        {"normalizer": {"type": "Lowercase"}},
    ],
)
def test_gguf_refuses_an_unknown_rule_unless_it_is_named(bench, change):
    source = bench.source("gpt-2")
    bench.edit(source / "tokenizer.json", **change)
    with pytest.raises(RefusalError, match="override `pre_tokenizer`"):
        bench.export(source, "gguf", 600)
    assert ggml(bench.export(source, "gguf", 600, "falcon"))["pre"] == "falcon"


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
        bench.export(source, "gguf", 320)


def test_gguf_needs_a_tokenizer(bench):
    with pytest.raises(RefusalError, match="`tokenizer` setting"):
        bench.export(bench.describe(bench.new_folder()), "gguf", 320)
