"""What we export gives the source's ids in the programs that will read it."""

import json
import subprocess
from base64 import b64decode

import pytest
import tiktoken
import tokenizers
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.programs import require
from support.tokenizers import CHAT_TEMPLATE, EOS, LLAMA3_PATTERN, STYLES, write_sentencepiece

from ckptflow.tokenizer import export_gguf, export_hf, export_lit_llama, export_litgpt, export_meta
from ckptflow.tokenizer.encoders import encode
from ckptflow.tokenizer.reading import load
from ckptflow.tokenizer.splitting import SYNONYMS
from ckptflow.verification.tokenizer import PROBES

TEXT = " ".join(PROBES) + " the tensor moves once again  "


def json_ids(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def sentencepiece_ids(folder, text):
    return SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text, add_bos=True)


def tiktoken_ids(folder, text):
    lines = (folder / "tokenizer.model").read_text().splitlines()
    ranks = {b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    encoding = tiktoken.Encoding("test", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return [len(ranks), *encoding.encode(text)]


def llama_cpp_ids(folder, text):
    command = [
        require("llama-tokenize"),
        "-m",
        folder / "model.gguf",
        "--stdin",
        "--ids",
        "--no-escape",
        "--log-disable",
    ]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def auto_tokenizer(folder, model_type="llama"):
    from transformers import AutoTokenizer

    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return AutoTokenizer.from_pretrained(folder)


def as_gguf(bench, folder, pre_tokenizer=None):
    tokenizer = bench.describe(folder)
    return bench.write(export_gguf(tokenizer, tokenizer.size + 5, pre_tokenizer))


@pytest.mark.parametrize(
    ("name", "reference", "text"),
    [
        *((name, json_ids, f"{TEXT}{EOS} more") for name in (*STYLES, "real-gpt2", "real-smollm2")),
        ("metaspace", json_ids, TEXT),
        ("golden", sentencepiece_ids, f" {TEXT}"),
        ("sentencepiece", sentencepiece_ids, TEXT),
        ("tiktoken", tiktoken_ids, TEXT),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_llama_cpp_gives_the_sources_ids_and_so_does_the_way_back(bench, name, reference, text):
    source = bench.source(name)
    converted, expected = as_gguf(bench, source), reference(source, text)
    assert llama_cpp_ids(converted, text) == expected
    for tokenizer in map(bench.describe, (source, converted)):  # and verification computes those same ids
        vocabulary = load(tokenizer).vocabulary
        assert encode(tokenizer, vocabulary, [text]) == [expected[vocabulary.add_bos :]]
    back = bench.write(export_hf(bench.describe(converted)))
    assert auto_tokenizer(back)(text).input_ids == expected


@pytest.mark.parametrize(("synonym", "style"), SYNONYMS.items())
def test_llama_cpp_agrees_on_the_synonyms_of_rules(bench, synonym, style):
    source = bench.source(style)
    assert llama_cpp_ids(as_gguf(bench, source, synonym), TEXT) == json_ids(source, TEXT)


def test_vocab_and_merges_alone_give_the_ids_of_tokenizer_json(bench):
    source = bench.source("real-gpt2")
    text = f"{TEXT}{EOS}"
    expected = json_ids(source, text)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (source / name).unlink()
    assert json_ids(bench.write(export_litgpt(bench.describe(source))), text) == expected
    assert llama_cpp_ids(as_gguf(bench, source), text) == expected


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("name", "reference"),
    [("sentencepiece", sentencepiece_ids), ("unigram", sentencepiece_ids), ("tiktoken", tiktoken_ids)],
)
def test_a_bare_model_file_becomes_a_working_hf_tokenizer(bench, name, reference, model_type):
    source = bench.source(name)
    tokenizer = bench.describe(source)
    loaded = auto_tokenizer(bench.write(export_hf(tokenizer)), model_type)
    for text in (*PROBES, "  leading"):
        assert loaded(text).input_ids == reference(source, text)
    assert (len(loaded), loaded.bos_token_id, loaded.eos_token_id) == (
        tokenizer.size,
        tokenizer.ids.bos,
        tokenizer.ids.eos,
    )
    assert loaded.decode(loaded("it is so").input_ids, skip_special_tokens=True) == "it is so"


@pytest.mark.parametrize("export", [export_lit_llama, export_meta])
def test_sentencepiece_is_rebuilt_from_gguf_and_from_tokenizer_json(bench, export):
    golden = bench.source("golden")
    for source in (as_gguf(bench, golden), bench.source("metaspace")):
        rebuilt = bench.write(export(bench.describe(source)))
        assert sentencepiece_ids(rebuilt, TEXT) == sentencepiece_ids(golden, TEXT)


def test_a_llama_3_tokenizer_json_is_written_as_tiktoken(bench):
    source = bench.source("llama-bpe")
    assert tiktoken_ids(bench.write(export_meta(bench.describe(source))), TEXT) == json_ids(source, TEXT)


def test_tiktoken_comes_back_from_hf_byte_for_byte(bench):
    source = bench.source("tiktoken")
    export = export_meta(bench.describe(bench.write(export_hf(bench.describe(source)))))
    assert (export.files["tokenizer.model"], export.notes) == ((source / "tokenizer.model").read_bytes(), [])


def test_named_chat_templates_come_back_from_gguf(bench):
    source = bench.source("qwen2")
    templates = {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    bench.edit(source / "tokenizer_config.json", chat_template=listed)
    loaded = auto_tokenizer(bench.write(export_hf(bench.describe(as_gguf(bench, source)))), "qwen2")
    assert (loaded.chat_template, loaded.eos_token) == (templates, EOS)
    assert loaded(TEXT).input_ids == json_ids(source, TEXT)


def test_runs_of_spaces_with_tied_scores_as_in_llama_2(bench):
    source = bench.new_folder()
    write_sentencepiece(source, vocab_size=2000, allow_whitespace_only_pieces=False)
    model = ModelProto.FromString((source / "tokenizer.model").read_bytes())
    for length in range(2, 17):
        model.pieces.add(piece="▁" * length, score=-1e9)
    (source / "tokenizer.model").write_bytes(model.SerializeToString())
    text = TEXT + "".join(" " * length + "ab\n" for length in range(40))
    as_json = bench.write(export_hf(bench.describe(source)))
    assert json_ids(as_json, text) == sentencepiece_ids(source, text)
    assert llama_cpp_ids(as_gguf(bench, as_json), text) == sentencepiece_ids(source, text)
