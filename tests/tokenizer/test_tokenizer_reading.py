import json
import random
import subprocess
import sys
from contextlib import suppress

import msgspec
import pytest

from ckptflow.errors import CkptflowError, InputError
from ckptflow.tokenizer import TokenIds, Tokenizer

MAIN_FILES = [
    ("gpt-2", "tokenizer.json"),
    ("gpt-2", "tokenizer_config.json"),
    ("sentencepiece", "tokenizer.model"),
    ("tiktoken", "tokenizer.model"),
    ("tekken.json", "tekken.json"),
    ("pair", "vocab.json"),
    ("pair", "merges.txt"),
]


@pytest.mark.parametrize(
    ("name", "kind", "size", "ids"),
    [
        ("real-gpt2", "tokenizer.json", 50257, TokenIds(50256, (50256,))),
        ("real-smollm2", "tokenizer.json", 49152, TokenIds(1, (2,), 2)),
        ("golden", "sentencepiece", 320, TokenIds(1, (2,))),
        ("tiktoken", "tiktoken", 856, TokenIds(600, (601, 609))),
        ("pair", "vocab+merges", 600, TokenIds(598, (599,))),
    ],
)
def test_each_kind_is_described(bench, name, kind, size, ids):
    tokenizer = bench.describe(bench.source(name))
    assert (tokenizer.kind, tokenizer.size, tokenizer.ids) == (kind, size, ids)
    assert msgspec.json.decode(msgspec.json.encode(tokenizer), type=Tokenizer) == tokenizer


def test_llama_3_1_has_other_special_tokens(bench):
    source = bench.source("tiktoken")
    old, new = (bench.export(bench.describe(source, scaled_rope=s), "gguf").metadata for s in (False, True))
    assert old["tokenizer.ggml.tokens"][608:611] == [
        "<|reserved_special_token_4|>",
        "<|eot_id|>",
        "<|reserved_special_token_5|>",
    ]
    assert new["tokenizer.ggml.tokens"][608:612] == [
        "<|eom_id|>",
        "<|eot_id|>",
        "<|python_tag|>",
        "<|reserved_special_token_3|>",
    ]
    assert [new[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eom", "eot")] == [601, 608, 609]


def test_every_stop_id_is_kept_and_ids_that_are_no_tokens_are_dropped(bench):
    source = bench.source("gpt-2")
    bench.edit(source / "generation_config.json", eos_token_id=[7, 599])
    tokenizer = bench.describe(source, TokenIds(50256, (8, 50256), -1), rows=640)
    assert tokenizer.ids == TokenIds(598, (599, 7, 8))


def test_more_ordinary_tokens_than_rows_are_refused(bench):
    source = bench.source("gpt-2")
    with pytest.raises(InputError, match=r"tokenizer\.json.*600 tokens.*597 rows"):
        bench.describe(source, rows=597)


def test_an_absurd_id_is_refused_before_anything_is_allocated(bench):
    source = bench.source("sentencepiece")
    bench.edit(source / "added_tokens.json", more=10**12)
    with pytest.raises(InputError, match=r"added_tokens\.json.*limit"):
        bench.describe(source)


def test_vocab_without_merges_is_refused(bench):
    source = bench.source("pair")
    (source / "merges.txt").unlink()
    with pytest.raises(InputError, match="needs both"):
        bench.describe(source)


@pytest.mark.parametrize(("name", "file"), MAIN_FILES)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"\n\xff\x00 nonsense", "damaged|not valid"),
    ],
)
def test_a_bad_file_is_refused_by_name(bench, name, file, content, cause):
    source = bench.source(name)
    (source / file).write_bytes(content)
    with pytest.raises(InputError, match=f"{file}: .*({cause})"):
        bench.describe(source)


def test_a_damaged_tokenizer_model_beside_tokenizer_json_is_refused_where_it_would_be_used(bench):
    source = bench.source("metaspace")
    (source / "tokenizer.model").write_bytes((bench.source("golden") / "tokenizer.model").read_bytes()[:1000])
    with pytest.raises(InputError, match=r"tokenizer\.model: damaged"):
        bench.export(source, "meta")


def mutated_json(rng, node):
    """The document with one value, at any depth, replaced by one of another type."""
    if not isinstance(node, dict | list) or not node or rng.random() < 0.2:
        return rng.choice([None, -1, 10**6, "", "x", [], {}, [[]], True])
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = mutated_json(rng, node[key])
    return node


@pytest.mark.parametrize(
    ("name", "file"), [*MAIN_FILES, ("llama-bpe", "tokenizer.json"), ("metaspace", "tokenizer.json")]
)
def test_mutated_files_give_a_faithful_result_or_our_own_error(bench, name, file):
    path, rng = bench.source(name) / file, random.Random(0)
    original = path.read_bytes()
    for _ in range(25):
        at = rng.randrange(len(original))
        flipped = original[:at] + rng.randbytes(1) + original[at + 1 :]
        retyped = (
            json.dumps(mutated_json(rng, json.loads(original))).encode() if file.endswith("json") else original[:at]
        )
        path.write_bytes(rng.choice([flipped, retyped, retyped]))
        with suppress(CkptflowError):
            source = bench.describe(path.parent, rows=900)
            assert bench.compare(source, bench.convert(source, "litgpt"), "litgpt")[0] == []
            bench.export(source, "meta")
            bench.export(source, "gguf")


def test_no_heavy_library_is_imported(bench):
    program = """
import sys
import ckptflow.tokenizer as package
package.describe({"tokenizer.json": sys.argv[1]}, package.TokenIds(), None)
heavy = {"numpy", "torch", "transformers", "gguf", "sentencepiece", "google.protobuf", "tokenizers"}
print(*sys.modules.keys() & heavy)
"""
    command = [sys.executable, "-c", program, bench.source("gpt-2") / "tokenizer.json"]
    assert subprocess.check_output(command, text=True).split() == []
