"""What we export gives the source's ids in the programs that will read it."""

import json
import re
import subprocess
from base64 import b64decode

import pytest
import tiktoken
import tokenizers
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.programs import require
from support.tokenizers import CHAT_TEMPLATE, EOS, LLAMA3_PATTERN, STYLES, write_sentencepiece

from ckptflow.errors import RefusalError
from ckptflow.formats.gguf.tokenizer import fitting_name
from ckptflow.tokenizer import TokenIds, describe_verbatim
from ckptflow.tokenizer.splitting import OTHER_NAMES, RULES
from ckptflow.verification.tokenizer import encode_text
from ckptflow.verification.tokenizer.ids import PROBES

TEXT = " ".join(PROBES) + " the tensor moves once again  "
AYA_TEXT = re.sub(r" +(?=\d)", " ", TEXT).replace(
    "camelCase", ""
)  # without the differences that the result's note names


def json_ids(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def sentencepiece_ids(folder, text):
    return SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text, add_bos=True)


def tiktoken_ids(folder, text):
    lines = (folder / "tokenizer.model").read_text().splitlines()
    ranks = {b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    encoding = tiktoken.Encoding("test", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return [len(ranks), *encoding.encode(text)]


def run_llama_cpp(folder, text):
    command = [require("llama-tokenize"), "-m", folder / "model.gguf", "--stdin", "--ids", "--no-escape"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True)


def llama_cpp_ids(folder, text):
    return json.loads(run_llama_cpp(folder, text).stdout)


def llama_cpp_stops(folder):
    return {int(index) for index in re.findall(rb"EOG token += (\d+)", run_llama_cpp(folder, "a").stderr)}


def as_gguf(bench, folder, pre_tokenizer=None, **options):
    tokenizer = bench.describe(folder)
    return bench.convert(tokenizer, "gguf", tokenizer.size + 5, pre_tokenizer, **options)


def assert_same_ids_there_and_back(bench, source, text, expected, **options):
    converted = as_gguf(bench, source, **options)
    assert llama_cpp_ids(converted, text) == expected
    for folder in (source, converted):  # and verification computes those same ids
        assert encode_text(bench.describe(folder), text) == expected
    size = bench.describe(source).size + 5
    assert bench.compare(source, converted, "gguf", size) == ([], [])
    assert bench.auto_tokenizer(bench.convert(converted, "hf", size))(text).input_ids == expected
    return converted


@pytest.mark.parametrize(
    ("name", "reference", "text"),
    [
        *((name, json_ids, f"{TEXT}{EOS} more") for name in (*STYLES, "real-smollm2", "real-pythia") if name != "aya"),
        ("aya", json_ids, AYA_TEXT),
        pytest.param("real-gpt2", json_ids, f"{TEXT}{EOS} more", marks=pytest.mark.slow),
        ("real-granite", json_ids, f"{TEXT}<|end_of_role|> more"),
        ("metaspace", json_ids, TEXT),
        ("mistral", json_ids, f" {TEXT}</s>a<s> b"),
        ("golden", sentencepiece_ids, f" {TEXT}"),
        ("sentencepiece", sentencepiece_ids, TEXT),
        ("tiktoken", tiktoken_ids, TEXT),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_llama_cpp_gives_the_sources_ids_and_so_does_the_way_back(bench, name, reference, text):
    source = bench.source(name)
    assert_same_ids_there_and_back(bench, source, text, reference(source, text))
    if name in STYLES:
        assert bench.export(source, "gguf").metadata["tokenizer.ggml.pre"] == STYLES[name].rule


@pytest.mark.parametrize(
    ("name", "architecture", "model"),
    [("gemma2", "gemma2", "llama"), ("gemma", "gemma3_text", "llama"), ("gemma", "gemma4_text", "gemma4")],
)
def test_gemma(bench, name, architecture, model):
    source = bench.source(name)
    text = f"<start_of_turn>user\n {TEXT}<end_of_turn>" + "".join(" " * n + "ab" + "\n" * n for n in range(12))
    expected = bench.auto_tokenizer(source, architecture)(text).input_ids
    converted = assert_same_ids_there_and_back(bench, source, text, expected, architecture=architecture)
    assert bench.export(source, "gguf", architecture=architecture).metadata["tokenizer.ggml.model"] == model
    command = [require("llama-tokenize"), "-m", converted / "model.gguf", "-p", "a    b", "--log-disable"]
    assert "'    '" in subprocess.check_output(command, text=True)  # it prints spaces, not their marks


def test_user_defined_pieces_as_transformers_saves_them(bench):
    folder = bench.new_folder()
    write_sentencepiece(folder, user_defined_symbols=("[REF|1]", "▁▁", "▁▁▁▁"), add_dummy_prefix=False)
    text = f"a[REF|1]b {TEXT}"
    expected = sentencepiece_ids(folder, text)
    bench.edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    for source in (folder, bench.resaved(folder, "mistral")):
        assert_same_ids_there_and_back(bench, source, text, expected)
        assert json_ids(bench.convert(as_gguf(bench, source), "litgpt"), text) == expected


def test_tekken_json_gives_the_ids_of_transformers_own_reader(bench):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    source, text = bench.source("tekken.json"), f"[INST]{TEXT}[/INST]"
    expected = MistralConverter(str(source / "tekken.json")).converted().encode(text).ids
    assert_same_ids_there_and_back(bench, source, text, [1, *expected])


def test_phi3_strips_after_its_tokens_under_any_name(bench):
    source = bench.convert(bench.source("sentencepiece"), "hf")
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    stripping = [tokenizers.AddedToken(t, rstrip=True, normalized=False) for t in ("</s>", "<|user|>", "<|end|>")]
    tokenizer.add_special_tokens([EOS, *stripping])
    tokenizer.save(str(source / "tokenizer.json"))
    export, text = bench.export(source, "gguf"), f"<|user|>\nHi<|end|>\n {EOS}\nx"
    export.metadata["general.name"] = fitting_name(bench.index(source), "pirate")
    converted = bench.write(export)
    assert llama_cpp_ids(converted, text) == json_ids(source, text) == json_ids(bench.convert(converted, "hf"), text)
    assert not any("rstrip" in note for note in export.notes)


def test_another_model_may_have_phi3_in_its_name(bench):
    source = bench.source("gpt-2")
    export = bench.export(source, "gguf")
    export.metadata["general.name"] = "Delphi3"
    with pytest.raises(subprocess.CalledProcessError):
        llama_cpp_ids(bench.write(export), "a")
    assert "cannot load" in bench.compare(source, bench.write(export), "gguf")[0][0]
    export.metadata["general.name"] = fitting_name(bench.index(source), "Delphi3")
    assert llama_cpp_ids(bench.write(export), TEXT) == json_ids(source, TEXT)


@pytest.mark.slow
def test_llama_cpp_runs_every_name_as_the_table_says(bench):
    """In this vocabulary every pair of the text's bytes can merge, so any other cut changes the ids."""
    source = bench.source("gpt-2")
    letters = "".join(word for word, _ in tokenizers.pre_tokenizers.ByteLevel(False).pre_tokenize_str(TEXT))
    pairs = sorted({letters[at : at + 2] for at in range(len(letters) - 1)}, key=lambda pair: pair[::-1])
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *pairs, "Ġquick"]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": [list(pair) for pair in pairs]}
    bench.edit(source / "tokenizer.json", model=model, added_tokens=[])
    export = bench.export(source, "gguf")
    for name in [*RULES, *OTHER_NAMES]:
        export.metadata["tokenizer.ggml.pre"] = name
        text = AYA_TEXT if name == "tiny_aya" else TEXT
        found = llama_cpp_ids(converted := bench.write(export), text)
        assert encode_text(bench.describe(converted), text) == (found if name in RULES else None), name


def test_a_word_that_no_merge_makes_is_refused_where_llama_cpp_would_miss_it(bench):
    source = bench.source("gpt-oss")
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    bench.edit(source / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"Ġunmade": 598}}, added_tokens=[])
    with pytest.raises(RefusalError, match=r"ignore_merges.* unmade"):
        bench.export(source, "gguf")
    accepted = bench.export(source, "gguf", pre_tokenizer="gpt-4o")
    assert llama_cpp_ids(bench.write(accepted), " unmade") != json_ids(source, " unmade") == [598]
    assert "other ids to 1 words" in " ".join(accepted.notes)


def test_pieces_that_only_scores_would_join_get_the_merges(bench):
    source = bench.source("gemma")
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    unmade = next(left + right for left, right in model["merges"] if (left + right).isascii() and right.isalpha())
    merges = [merge for merge in model["merges"] if "".join(merge) != unmade]
    bench.edit(source / "tokenizer.json", model=model | {"merges": merges})
    assert llama_cpp_ids(as_gguf(bench, source), unmade) == json_ids(source, unmade)
    bench.edit(source / "tokenizer_config.json", add_bos_token=False)
    with pytest.raises(RefusalError, match="merges never do"):
        bench.export(source, "gguf")


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe"])
def test_explicit_flags_win_over_tokenizer_json(bench, name):
    source = bench.source(name)
    adds = not STYLES[name].bos
    bench.edit(source / "tokenizer_config.json", add_bos_token=adds, add_eos_token=adds)
    plain = [index for index in json_ids(source, TEXT) if index != 598]
    assert llama_cpp_ids(as_gguf(bench, source), TEXT) == ([598, *plain, 599] if adds else plain)
    for target in ("gguf", "litgpt", "hf"):
        export = bench.export(source, target)
        assert f"add_bos_token: {str(adds).lower()} in tokenizer_config.json disagrees" in " ".join(export.notes)
        assert bench.compare(source, bench.write(export), target) == ([], [])


@pytest.mark.parametrize(
    ("name", "flag", "target"),
    [
        ("real-smollm2", True, "litgpt"),
        ("metaspace", False, "litgpt"),
        ("metaspace", False, "gguf"),
        ("golden", False, "litgpt"),
        ("golden", False, "gguf"),
    ],
)
def test_add_prefix_space_in_the_config_alone(bench, name, flag, target):
    source = bench.source(name)
    bench.edit(source / "tokenizer_config.json", add_prefix_space=flag)
    expected = bench.auto_tokenizer(source)("Hello world").input_ids
    converted = bench.convert(source, target, 50_000 if flag else None)
    assert (json_ids if target == "litgpt" else llama_cpp_ids)(converted, "Hello world") == expected
    assert bench.compare(source, converted, target, 50_000 if flag else None) == ([], [])
    if flag:
        assert expected == [38699, 905]
        with pytest.raises(RefusalError, match="add_prefix_space"):
            bench.export(source, "gguf", 50_000)


def test_tokenizer_model_is_rebuilt_without_the_prefix_that_the_config_switches_off(bench):
    source = bench.source("golden")
    bench.edit(source / "tokenizer_config.json", add_prefix_space=False)
    expected = bench.auto_tokenizer(source)("it is").input_ids
    assert sentencepiece_ids(bench.convert(source, "meta"), "it is") == expected


def test_tokens_that_only_the_config_adds_or_names(bench):
    source, text = bench.source("gpt-2"), "a<tool>b! <mask><new>"
    listed = {"600": {"content": "<tool>", "special": False, "normalized": False}}
    changes = {
        "added_tokens_decoder": listed,
        "pad_token": "!",
        "mask_token": "<mask>",
        "extra_special_tokens": ["<new>"],
    }
    bench.edit(source / "tokenizer_config.json", **changes)
    expected = bench.auto_tokenizer(source)(text).input_ids
    assert expected[-2:] == [601, 602]
    assert_same_ids_there_and_back(bench, source, text, expected)
    assert json_ids(bench.convert(source, "litgpt"), text) == expected


def with_special_tokens(bench, texts):
    source = bench.source("llama-bpe")
    bench.edit(source / "tokenizer_config.json", extra_special_tokens=texts)
    return source


@pytest.mark.parametrize(
    "texts",
    [
        ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>"],
        ["<|end|>", "<|return|>", "<|call|>"],
        ["<|end|>", "<fim_pad>", "<reponame>", "<|file_sep|>", "<|im_end|>"],
        ["</s>", "<turn|>", "<|tool_response>", "<eos>"],
    ],
)
def test_stops_that_llama_cpp_knows_by_name_reach_transformers(bench, texts):
    converted = as_gguf(bench, with_special_tokens(bench, texts))
    stops = json.loads((bench.convert(converted, "hf") / "generation_config.json").read_text())["eos_token_id"]
    assert (stops[0], set(stops)) == (599, llama_cpp_stops(converted))
    assert len(stops) > 2


def test_llama_cpp_stops_at_six_ids_besides_those_it_knows(bench):
    source = with_special_tokens(bench, ["<|im_end|>", *(f"<stop{n}>" for n in range(5))])
    export = bench.export(bench.describe(source, TokenIds(stops=tuple(range(600, 606)))), "gguf")
    assert (llama_cpp_stops(bench.write(export)), export.notes) == (set(range(599, 606)), [])


def test_an_early_gguf_takes_its_rule_from_the_override(bench):
    source = bench.source("smollm")
    export = bench.export(source, "gguf")
    del export.metadata["tokenizer.ggml.pre"]
    with pytest.raises(RefusalError, match="override `pre_tokenizer`"):
        bench.export(early := bench.write(export), "hf")
    converted = bench.convert(early, "hf", pre_tokenizer="smollm")
    assert (json_ids(converted, TEXT), bench.compare(early, converted)[0]) == (json_ids(source, TEXT), [])


def test_vocab_and_merges_alone_give_the_ids_of_tokenizer_json(bench):
    source = bench.source("real-gpt2")
    text = f"{TEXT}{EOS}"
    expected = json_ids(source, text)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (source / name).unlink()
    assert json_ids(bench.convert(source, "litgpt", 60_000), text) == expected
    assert llama_cpp_ids(as_gguf(bench, source), text) == expected


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("name", "reference"),
    [("sentencepiece", sentencepiece_ids), ("unigram", sentencepiece_ids), ("tiktoken", tiktoken_ids)],
)
def test_a_bare_model_file_becomes_a_working_hf_tokenizer(bench, name, reference, model_type):
    source = bench.source(name)
    tokenizer = bench.describe(source)
    loaded = bench.auto_tokenizer(bench.convert(tokenizer, "hf"), model_type)
    for text in (*PROBES, "  leading"):
        assert loaded(text).input_ids == reference(source, text)
    assert (len(loaded), loaded.bos_token_id, loaded.eos_token_id) == (
        tokenizer.size,
        tokenizer.ids.bos,
        tokenizer.ids.eos,
    )
    assert loaded.decode(loaded("it is so").input_ids, skip_special_tokens=True) == "it is so"


@pytest.mark.parametrize("target", ["lit-llama", "meta"])
def test_sentencepiece_is_rebuilt_from_gguf_and_from_tokenizer_json(bench, target):
    golden = bench.source("golden")
    for source in (as_gguf(bench, golden), bench.source("metaspace")):
        rebuilt = bench.convert(source, target)
        assert sentencepiece_ids(rebuilt, TEXT) == sentencepiece_ids(golden, TEXT)


def test_a_llama_3_tokenizer_json_is_written_as_tiktoken(bench):
    source = bench.source("llama-bpe")
    assert tiktoken_ids(bench.convert(source, "meta"), TEXT) == json_ids(source, TEXT)


def test_tiktoken_comes_back_from_hf_byte_for_byte(bench):
    source = bench.source("tiktoken")
    export = bench.export(bench.convert(source, "hf"), "meta")
    assert (export.files["tokenizer.model"], export.notes) == ((source / "tokenizer.model").read_bytes(), [])


def test_named_chat_templates_come_back_from_gguf(bench):
    source = bench.source("qwen2")
    templates = {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    bench.edit(source / "tokenizer_config.json", chat_template=listed)
    loaded = bench.auto_tokenizer(bench.convert(as_gguf(bench, source), "hf"), "qwen2")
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
    as_json = bench.convert(source, "hf")
    assert json_ids(as_json, text) == sentencepiece_ids(source, text)
    assert llama_cpp_ids(as_gguf(bench, as_json), text) == sentencepiece_ids(source, text)


def test_a_tokenizer_from_elsewhere_is_not_rebuilt_by_the_architectures_class(bench):
    source = bench.source("smollm")
    (source / "tokenizer_config.json").unlink()
    loaded = bench.auto_tokenizer(bench.convert(source, "hf", format="meta"))
    assert loaded(TEXT).input_ids == json_ids(source, TEXT)


@pytest.mark.parametrize(("name", "reference"), [("llama-bpe", json_ids), ("sentencepiece", sentencepiece_ids)])
def test_a_long_text_gets_the_ids_that_it_would_get_whole(bench, name, reference):
    source, text = bench.source(name), TEXT * 160
    assert encode_text(bench.describe(source), text) == reference(source, text)


@pytest.mark.parametrize("name", ["llama-bpe", "pair", "golden"])
def test_the_tokenizer_of_an_undeclared_architecture_encodes(bench, name):
    source = bench.source(name)
    tokenizer = describe_verbatim({path.name: str(path) for path in source.iterdir()})
    assert encode_text(tokenizer, TEXT) == bench.auto_tokenizer(source)(TEXT).input_ids
