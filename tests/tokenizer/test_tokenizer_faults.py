"""Planted faults: whatever would make the result's program tokenize, stop or sample otherwise must fail."""

import json

import pytest
from support.tokenizers import EOS, write_byte_bpe, write_sentencepiece

from ckptflow.tokenizer import TokenIds, reading, side_files, tokenizer_json

CONFIG, GENERATION, JSON = "tokenizer_config.json", "generation_config.json", "tokenizer.json"
STATED = TokenIds(598, (599, 600))
TRUNCATION = {"max_length": 16, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
PADDING = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 599, "pad_type_id": 0, "pad_token": EOS}


def chat_model(bench, name="llama-bpe"):
    """With a second stop, another special token, an added one that is not special, and sampling defaults."""
    folder = bench.source(name)
    added = json.loads((folder / JSON).read_text())["added_tokens"]
    new = [(600, "<turn>", True), (601, "<role>", True), (602, "<think>", False)]
    bench.edit(
        folder / JSON, added_tokens=added + [added[0] | {"id": n, "content": t, "special": s} for n, t, s in new]
    )
    bench.edit(folder / GENERATION, bos_token_id=598, eos_token_id=[599, 600], do_sample=True, temperature=0.6)
    return folder


def retyped(index, special):
    return lambda tokens: [token | {"special": special} if token["id"] == index else token for token in tokens]


FILE_FAULTS = [
    (CONFIG, "chat_template", "{{ other }}", "template 'default' differs"),
    (CONFIG, "chat_template", None, "template 'default' is lost"),
    (CONFIG, "bos_token", "<role>", "bos_token is id 601"),
    (CONFIG, "eos_token", "<turn>", "eos_token is id 600"),
    (CONFIG, "add_bos_token", False, "BOS"),
    (GENERATION, "eos_token_id", 599, "600"),
    (GENERATION, "eos_token_id", [599, 600, 7], "does not state: 7"),
    (GENERATION, "temperature", 1.5, "differs from the source's in: temperature"),
    (GENERATION, "do_sample", None, "differs from the source's in: do_sample"),
    (GENERATION, "max_new_tokens", 3, "differs from the source's in: max_new_tokens"),
    (GENERATION, "use_cache", False, "use_cache"),
    (JSON, "decoder", None, "decodes"),
    (JSON, "truncation", TRUNCATION, "truncation"),
    (JSON, "padding", PADDING, "padding"),
    (JSON, "normalizer", {"type": "Lowercase"}, "token ids differ"),
    (JSON, "normalizer", {"type": "NFC"}, "token ids differ"),
    (JSON, "added_tokens", lambda tokens: tokens[:-1], "added tokens differ"),
    (JSON, "added_tokens", retyped(601, False), "<role> changed"),
    (JSON, "added_tokens", retyped(602, True), "<think> changed"),
    (JSON, "added_tokens", lambda tokens: [token | {"lstrip": True} for token in tokens], "token ids differ"),
]
TRANSFORMERS_FAULTS = [
    (JSON, "post_processor", None, "BOS"),
    (CONFIG, "add_prefix_space", True, "token ids differ"),
    (CONFIG, "tokenizer_class", "Qwen2Tokenizer", "in transformers"),
    (CONFIG, "split_special_tokens", True, "in transformers"),
    (CONFIG, "model_max_length", 16, "model_max_length"),
    (CONFIG, "pad_token", "!", "added tokens differ"),
    (GENERATION, "eos_token_id", [600, 599], "eos_token_id"),
]


@pytest.mark.parametrize(
    ("target", "file", "key", "change", "message"),
    [
        *((target, *fault) for target in ("hf", "litgpt") for fault in FILE_FAULTS),
        *(("hf", *fault) for fault in TRANSFORMERS_FAULTS),
        ("litgpt", CONFIG, "tokenizer_class", None, "LitGPT cannot load"),
    ],
)
def test_a_changed_file_fails(bench, target, file, key, change, message):
    source = bench.describe(chat_model(bench), STATED)
    path = bench.convert(source, target) / file
    bench.edit(path, **{key: change(json.loads(path.read_text())[key]) if callable(change) else change})
    converted = bench.describe(path.parent, STATED if target == "hf" else TokenIds())
    assert message in "\n".join(bench.compare(source, converted, target)[0])


def test_a_flag_that_transformers_ignores_does_not_excuse_a_lost_bos(bench):
    source = chat_model(bench)
    bench.edit(source / CONFIG, add_bos_token=True)
    converted = bench.convert(source, "hf")
    bench.edit(converted / JSON, post_processor=None)
    assert "in transformers" in bench.compare(source, converted)[0][0]
    built = bench.convert(embedded := bench.convert(source, "gguf"), "hf")
    bench.edit(built / JSON, post_processor=None)
    bench.edit(built / CONFIG, add_bos_token=True)
    assert "BOS" in bench.compare(embedded, built)[0][0]


@pytest.mark.parametrize("first", ["hf", "gguf"])
def test_a_deleted_generation_config_fails(bench, first):
    source = bench.describe(bench.convert(chat_model(bench), first), STATED)
    ((folder := bench.convert(source, "hf")) / GENERATION).unlink()
    converted = bench.describe(folder, STATED)
    assert "lost" in "\n".join(bench.compare(source, converted)[0])


def with_type(index, kind):
    return lambda types: [*types[:index], kind, *types[index + 1 :]]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("smollm", {"pre": "gpt-2"}, "token ids differ"),
        ("smollm", {"pre": "teken"}, "knows no pre-tokenizer 'teken'"),
        ("smollm", {"pre": None}, "pre-tokenizer"),
        ("smollm", {"pre": "falcon"}, "pre-tokenizer"),
        ("smollm", {"merges": lambda merges: merges[:-1]}, "merges differ"),
        ("smollm", {"tokens": lambda tokens: [tokens[1], tokens[0], *tokens[2:]]}, "id 0 is"),
        ("smollm", {"add_bos_token": True}, "BOS"),
        ("smollm", {"add_eos_token": True}, "EOS"),
        ("smollm", {"bos_token_id": 601}, "bos_token is id 601"),
        ("smollm", {"eot_token_id": None}, "stop ids are lost: 600"),
        ("smollm", {"eos_token_id": 600, "eot_token_id": 599}, "eos_token is id 600"),
        ("smollm", {"eom_token_id": 7}, "does not state: 7"),
        ("smollm", {"fim_pad_token_id": 601}, "does not state: 601"),
        ("smollm", {"token_type": with_type(601, 1)}, "<role> changed"),
        ("smollm", {"token_type": with_type(601, 4)}, "<role> changed"),
        ("smollm", {"token_type": with_type(602, 3)}, "<think> changed"),
        ("smollm", {"token_type": with_type(300, 3)}, "changed"),
        ("smollm", {"token_type": with_type(300, 5)}, "id 300 is None"),
        ("smollm", {"general.sampling.temp": 0.7}, "sampling defaults differ"),
        ("smollm", {"general.sampling.temp": 0.0}, "is greedy"),
        ("tiktoken", {"merges": lambda merges: merges[::-1]}, "token ids differ"),
        ("golden", {"scores": None}, "scores differ"),
        ("golden", {"add_space_prefix": False}, "token ids differ"),
        ("golden", {"token_type": lambda types: [1 if kind == 6 else kind for kind in types]}, "decodes"),
        ("gemma", {"scores": lambda scores: scores[::-1]}, "token ids differ"),
    ],
)
def test_a_changed_gguf_key_fails(bench, name, changes, message):
    source = chat_model(bench, name) if name == "smollm" else bench.source(name)
    export = bench.export(source, "gguf")
    for short, change in changes.items():
        key = short if "." in short else f"tokenizer.ggml.{short}"
        stated = export.metadata.pop(key, None)
        if change is not None:
            export.metadata[key] = change(stated) if callable(change) else change
    assert message in "\n".join(bench.compare(source, bench.write(export), "gguf")[0])


def test_a_stop_that_llama_cpp_knows_by_name_needs_no_key(bench):
    """llama.cpp's own Qwen2 file names one of the two stops."""
    source = bench.source("qwen2")
    bench.edit(source / CONFIG, eos_token="<|im_end|>")
    bench.edit(source / GENERATION, eos_token_id=[600, 599])
    export = bench.export(source, "gguf")
    del export.metadata["tokenizer.ggml.eot_token_id"]
    assert bench.compare(source, bench.write(export), "gguf") == ([], [])


def test_a_stop_by_name_that_ends_a_turn_must_leave_gguf(bench):
    source = bench.source("llama-bpe")
    bench.edit(source / CONFIG, extra_special_tokens=["<|eot_id|>"], chat_template="{{ messages }}<|eot_id|>")
    converted = bench.convert(embedded := bench.convert(source, "gguf"), "hf")
    bench.edit(converted / GENERATION, eos_token_id=599)
    assert bench.compare(embedded, converted)[0] == ["stop ids are lost: 600"]


def overlook_flags(monkeypatch):
    monkeypatch.setattr(reading, "_follow_flags", lambda *_: [])


def misname_the_rule(monkeypatch):
    monkeypatch.setattr(tokenizer_json, "recognise", lambda *_: "gpt-2")


def overlook_templates(monkeypatch):
    monkeypatch.setattr(side_files, "_templates", lambda _: {})


def overlook_stops(monkeypatch):
    monkeypatch.setattr(side_files, "_ids", lambda _: TokenIds())


def swap_merges(monkeypatch):
    monkeypatch.setattr(tokenizer_json, "_drain", reversed)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (overlook_flags, "BOS"),
        (misname_the_rule, "token ids differ"),
        (overlook_templates, "is lost"),
        (overlook_stops, "stop ids are lost"),
        (swap_merges, "merges differ"),
    ],
)
def test_a_fault_in_the_converters_reader_fails(bench, monkeypatch, plant, message):
    """The fault is in place for both sides, and for the whole of the verification."""
    source = chat_model(bench, "smollm")
    bench.edit(source / CONFIG, add_bos_token=True)
    plant(monkeypatch)
    assert message in "\n".join(bench.compare(source, bench.convert(source, "gguf"), "gguf")[0])


def test_another_tokenizer_of_the_same_size_fails(bench):
    first, second = bench.new_folder(), bench.new_folder()
    write_byte_bpe(first, 270)
    write_byte_bpe(second, 270, seed=1)
    assert "vocabulary differs" in bench.compare(first, second)[0][0]


def test_a_wrong_tokenizer_model_beside_the_right_tokenizer_json_fails(bench):
    source = bench.source("metaspace")
    write_sentencepiece(converted := bench.convert(source, "lit-llama"))
    assert bench.compare(source, converted, "lit-llama")[0][0].startswith("tokenizer.model: ")


def test_an_override_is_checked_by_its_ids_or_noted(bench):
    source = bench.source("smollm")
    steps = json.loads((source / JSON).read_text())["pre_tokenizer"]["pretokenizers"]
    bench.edit(source / JSON, pre_tokenizer={"type": "Sequence", "pretokenizers": [steps[0], *steps]})

    def compare(override):
        return bench.compare(source, bench.convert(source, "gguf", pre_tokenizer=override), "gguf")

    assert compare("smollm") == ([], [])
    assert "token ids differ" in compare("gpt-2")[0][0]
    assert "not the source's" in compare("falcon")[0][0]
    punctuation = {"type": "Punctuation", "behavior": "Contiguous"}
    bench.edit(source / JSON, pre_tokenizer={"type": "Sequence", "pretokenizers": [punctuation, *steps]})
    assert compare("falcon") == ([], ["text was not encoded, as ckptflow cannot reproduce the pre-tokenizer"])


def test_what_transformers_saves_again_passes(bench):
    source = bench.source("llama-bpe")
    assert bench.compare(source, bench.resaved(source, "llama")) == ([], [])
