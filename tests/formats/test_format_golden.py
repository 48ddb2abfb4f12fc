"""The golden cases, whose files and logits come from lit-llama's and llm.c's own programs."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.models import GOLDEN, GPT2, hf_logits, load_hf
from support.routes import assert_same_bits, convert, hf_tensors, real_folder


def assert_golden_logits(folder, case):
    expected = load_file(GOLDEN / case / "expected.safetensors")
    torch.testing.assert_close(hf_logits(folder, expected["tokens"].long()), expected["logits"], atol=1e-4, rtol=0)


def test_lit_llama_equals_the_original_scripts_file(tmp_path):
    folder = convert(GOLDEN / "llama/hf", "lit-llama", tmp_path / "out", dtype="float32").folder
    found, expected = (torch.load(at / "lit-llama.pth", weights_only=True) for at in (folder, GOLDEN / "llama"))
    assert_same_bits(found, expected)
    assert (folder / "tokenizer.model").read_bytes() == (GOLDEN / "llama/hf/tokenizer.model").read_bytes()


@pytest.mark.parametrize(
    ("source", "overrides"),
    [("llama/hf", {}), ("llama/lit-llama.pth", {"heads": 4}), ("llmc/gpt2_fp32.bin", {}), ("llmc/gpt2_bf16.bin", {})],
)
def test_transformers_gives_the_golden_logits(tmp_path, source, overrides):
    folder = convert(GOLDEN / source, "hf", tmp_path / "out", overrides=overrides).folder
    assert_golden_logits(folder, source.split("/")[0])


@pytest.mark.parametrize(("dtype", "name"), [("float32", "gpt2_fp32.bin"), ("bfloat16", "gpt2_bf16.bin")])
def test_llmc_equals_its_own_writers_file(tmp_path, dtype, name):
    between = convert(GOLDEN / "llmc/gpt2_fp32.bin", "hf", tmp_path / "hf").folder
    folder = convert(between, "llmc", tmp_path / "out", dtype=dtype).folder
    assert (folder / "model.bin").read_bytes() == (GOLDEN / "llmc" / name).read_bytes()
    assert not list(between.glob("tokenizer*")), "GPT-2's tokenizer does not fit this vocabulary"


def generated_text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    return tokenizer.decode(load_hf(folder).generate(**prompt, max_new_tokens=8, do_sample=False)[0])


def test_real_gpt2_comes_back_from_llmc_bit_for_bit(roomy_path):
    source = real_folder(GPT2)
    there = convert(source, "llmc", roomy_path / "llmc", verify="none").folder
    bare = (there / "model.bin").rename(roomy_path / "gpt2_124M.bin")  # as llm.c keeps it, with no tokenizer
    back = convert(bare, "hf", roomy_path / "hf", verify="none").folder
    weights = {f"transformer.{name}": t for name, t in hf_tensors(source).items() if not name.endswith(".attn.bias")}
    assert_same_bits(hf_tensors(back), weights)
    assert generated_text(back) == generated_text(source)
