"""Each bad source ends the command with status 2, one message, and nothing left on disk."""

import gzip
import json
import re
import struct

import pytest
import torch
from click.testing import CliRunner
from support.models import GOLDEN
from support.tokenizers import write_byte_bpe

from ckptflow.cli import main
from ckptflow.containers.registry import read_state_dict

WEIGHTS, BIN, CONFIG = "model.safetensors", "pytorch_model.bin", "config.json"
INDEX, SHARD = f"{WEIGHTS}.index.json", "model-00002-of-00002.safetensors"
UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
PAGE = "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
LLMC = (GOLDEN / "llmc/gpt2_fp32.bin").read_bytes()
COUNTS = r"expected (at least )?[\d,]+ bytes, found [\d,]+"


def put(name, content):
    return lambda folder: folder.write(name, content)


def alone(content):
    return lambda folder: folder.write("sub/file.bin", content) or folder / "sub/file.bin"


def cut(name):
    return lambda folder: folder.change(name, lambda data: data[: len(data) // 2])


def config(**fields):
    return lambda folder: folder.config(**fields)


def without(*names):
    return lambda folder: folder.remove(*names)


def tensors(changed, without=None):
    return lambda folder: folder.update(changed, without)


def value(number):
    return tensors({UP: torch.zeros(160, 96).index_fill(0, torch.tensor(159), number)})


def sharded(folder):
    folder.shard()


def legacy(folder):
    folder.save(folder.tensors, _use_new_zipfile_serialization=False)


def index(change):
    def step(folder):
        folder.shard()
        folder.change(INDEX, lambda data: json.dumps({"weight_map": change(json.loads(data)["weight_map"])}))

    return step


def flipped_bit(folder):
    at = read_state_dict(folder / BIN)[UP].offset
    folder.change(BIN, lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def broken_link(folder):
    folder.remove(WEIGHTS)
    (folder / WEIGHTS).symlink_to("../blobs/gone")


def llmc_file(magic):
    return alone(struct.pack("<2i1016x", magic, 3))


QUANTISERS = ("hqq", "aqlm")
# The file that the message names, the cause that it gives, and the steps that make the fault.
KINDS = {
    "LFS pointer": (WEIGHTS, "Git LFS pointer", put(WEIGHTS, POINTER)),
    "LFS pointer as a shard": (SHARD, "Git LFS pointer", sharded, put(SHARD, POINTER)),
    "LFS pointer as the index": (INDEX, "Git LFS pointer", sharded, put(INDEX, POINTER)),
    "LFS pointer as the tokenizer": ("tokenizer.json", "Git LFS pointer", put("tokenizer.json", POINTER)),
    "HTML": (WEIGHTS, "HTML page", put(WEIGHTS, PAGE)),
    "HTML as the config": (CONFIG, "HTML page", put(CONFIG, PAGE)),
    "server's answer": (WEIGHTS, "holds text .'Entry not found'", put(WEIGHTS, "Entry not found")),
    "empty": (WEIGHTS, "is empty", put(WEIGHTS, "")),
    "zeros": (WEIGHTS, "header is invalid", put(WEIGHTS, bytes(999))),
    "broken link": (WEIGHTS, "a link to .*gone", broken_link),
    "compressed": ("file.bin", "bad magic number", alone(gzip.compress(LLMC))),
    "truncated shard": (SHARD, COUNTS, sharded, cut(SHARD)),
    "truncated zip": (BIN, COUNTS, tensors({}), cut(BIN)),
    "truncated legacy": (BIN, COUNTS, legacy, cut(BIN)),
    "truncated llm.c": ("file.bin", COUNTS, alone(LLMC[:-1])),
    "long safetensors": (WEIGHTS, f"too long: {COUNTS}", lambda f: f.change(WEIGHTS, lambda data: data + b"\n")),
    "long llm.c": ("file.bin", f"too long: {COUNTS}", alone(LLMC + bytes(4))),
    "damaged member": (BIN, "CRC of zip member data/", tensors({}), flipped_bit),
    "unknown dtype": (
        WEIGHTS,
        "unknown dtype 'F33'",
        lambda f: f.change(WEIGHTS, lambda d: d.replace(b"F32", b"F33", 1)),
    ),
    "missing shard": ("source", f"missing: {SHARD}", sharded, without(SHARD)),
    "missing index": ("source", "several weight files", sharded, without(INDEX)),
    "one shard alone": (
        SHARD,
        "one shard of several",
        sharded,
        config(model_type="bert"),
        without(INDEX, SHARD.replace("2", "1", 1)),
    ),
    "missing config": (WEIGHTS, "no config.json", without(CONFIG)),
    "missing config, index named": (INDEX, "no config.json", sharded, without(CONFIG), lambda f: f / INDEX),
    "missing weights": ("source", "holds no weights", without(WEIGHTS), put("optimizer.pt", "x")),
    "index lists more": (INDEX, "missing extra", index(lambda places: places | {"extra": SHARD})),
    "index lists less": (INDEX, f"holds {UP}", index(lambda places: {k: v for k, v in places.items() if k != UP})),
    "index is no index": (INDEX, "not a valid index", index(list)),
    "config is no JSON": (CONFIG, "not valid JSON", cut(CONFIG)),
    "config in UTF-16": (CONFIG, "not valid JSON", lambda f: f.change(CONFIG, lambda d: d.decode().encode("utf-16"))),
    "wrong shape": (WEIGHTS, r"has shape \[160, 96\].* calls for \[128, 96\]", config(intermediate_size=128)),
    "wrong heads": (WEIGHTS, "k_proj.weight has shape", config(num_key_value_heads=3)),
    "more layers": (WEIGHTS, "missing: model.layers.2", config(num_hidden_layers=3)),
    "fewer layers": (WEIGHTS, "unknown tensors.*model.layers.1", config(num_hidden_layers=1)),
    "absent tensor": (BIN, f"missing: {NORM}", tensors({}, without=NORM)),
    "unknown tensor": (BIN, "unknown tensors.*v_head", tensors({"v_head.weight": torch.ones(2)})),
    "a name twice": ("source", f"both {NORM} and module", tensors({f"module.{NORM}": torch.ones(96)})),
    "NaN": (BIN, f"{UP} holds NaN or infinity", value(torch.nan)),
    "infinity": (BIN, f"{UP} holds NaN or infinity", value(-torch.inf)),
    "overflow": (BIN, f"{UP} .* overflows float16; ask for bfloat16", value(7e4)),
    "half an adapter": (
        "source",
        "adapter whose adapter_model.safetensors is missing",
        without(WEIGHTS, CONFIG),
        put("adapter_config.json", "{}"),
    ),
    "adapter keys": (
        BIN,
        "lora_A.weight belongs to a LoRA",
        tensors({"model.layers.0.q.lora_A.weight": torch.ones(2)}),
    ),
    **{
        name: (CONFIG, f"already quantised with {name}", config(quantization_config={"quant_method": name}))
        for name in QUANTISERS
    },
    "packed weights": (BIN, "already quantised", tensors({UP.replace("weight", "qweight"): torch.ones(2).int()}, UP)),
    "int8 weights": (BIN, "already quantised", tensors({UP: torch.ones(160, 96, dtype=torch.int8)})),
    "FP8 weights": (BIN, "already quantised", tensors({UP: torch.ones(160, 96).to(torch.float8_e4m3fn)})),
    "other architecture": ("source", "unsupported architecture.*'bert'.* can: hf", config(model_type="bert")),
    "llm.c optimizer": ("file.bin", "llm.c's optimizer-state", llmc_file(20240527)),
    "llm.c debug": ("file.bin", "llm.c's debug-state", llmc_file(20240327)),
    "llm.c tokenizer": ("file.bin", "llm.c's tokenizer", llmc_file(20240328)),
    "llm.c LLaMA": ("file.bin", "llm.c's LLaMA", llmc_file(20240803)),
    "llm.c version": ("file.bin", "version 9 is unknown", alone(LLMC[:4] + b"\x09" + LLMC[5:])),
    "long tokenizer": ("tokenizer.json", "the embedding has no row", lambda f: write_byte_bpe(f.path, 302)),
    "past a limit": (WEIGHTS, "past the limit", put(WEIGHTS, b"\xff" * 8 + b"{")),
}


@pytest.fixture
def refusal(tmp_path):
    def of(source, to="gguf", dtype="float16"):
        before = set(tmp_path.rglob("*"))
        result = CliRunner().invoke(
            main, ["convert", str(source), "--to", to, "--dtype", dtype, "-o", f"{tmp_path}/out"]
        )
        assert (result.exit_code, result.stdout) == (2, ""), result.exception
        assert set(tmp_path.rglob("*")) == before
        (message,) = (line for line in result.stderr.splitlines() if not line.startswith(("wrote ", "checking")))
        return message

    return of


@pytest.mark.parametrize("kind", KINDS)
def test_the_message_names_file_cause_and_remedy(copy_of, refusal, kind):
    file, cause, *steps = KINDS[kind]
    folder = copy_of("llama")
    message = refusal([step(folder) for step in steps][-1] or folder.path)
    assert re.match(rf"error: {re.escape(str(folder.path.parent))}\S*/{file}: .*{cause}", message)
    assert re.search(r"; [a-z]|\. Formats that can", message), "no remedy"


@pytest.mark.parametrize(("options", "hint"), [({"to": "ggfu"}, "'gguf'"), ({"dtype": "bflaot16"}, "'bfloat16'")])
def test_a_misspelt_format_or_dtype(clean, refusal, options, hint):
    assert f"did you mean {hint}" in refusal(clean("llama"), **options)


@pytest.mark.parametrize("fault", [cut(WEIGHTS), alone(LLMC[:-1])], ids=["safetensors", "llm.c"])
def test_a_damaged_file_is_not_digested_first(copy_of, refusal, monkeypatch, fault):
    monkeypatch.delattr("ckptflow.sources.memo.identify")
    assert "truncated" in refusal(fault(folder := copy_of("llama")) or folder.path)
