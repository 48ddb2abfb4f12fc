"""llama.cpp itself runs our files."""

import shlex
import subprocess

import pytest
import torch
import transformers
from support.llama_cpp import llama_cpp_logits
from support.models import GPT2, SMOLLM2, hf_logits, save_tiny
from support.programs import require
from support.routes import GRANITE, PYTHIA, convert, real_folder, rope


def logits_and_expected(source, root, dtype="float32"):
    return llama_cpp_logits(convert(source, "gguf", root / "out", dtype=dtype, verify="none").folder, source)


YARN = {"factor": 4.0, "original_max_position_embeddings": 50}
TINY = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 200}),
    "mistral, odd width": ("mistral", {"hidden_size": 100}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 1e-6}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", rope("llama3", 5e5, original_max_position_embeddings=64)),
    "linear": ("llama", rope("linear", factor=2.5)),
    "yarn": ("llama", rope("yarn", **YARN)),
    "qwen2, yarn": ("qwen2", rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=200)),
    "qwen3, linear": ("qwen3", rope("linear", factor=2.5)),
    "gpt2": ("gpt2", {}),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 160}),
}


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_give_transformers_logits(tmp_path, name):
    model_type, settings = TINY[name]
    found, expected = logits_and_expected(save_tiny(tmp_path / "source", model_type, **settings), tmp_path)
    torch.testing.assert_close(found, expected, atol=5e-3 if model_type == "gpt2" else 1e-3, rtol=0)


@pytest.mark.parametrize("repo", [SMOLLM2, GPT2])
def test_real_models_give_transformers_logits(roomy_path, repo):
    found, expected = logits_and_expected(real_folder(repo), roomy_path)
    tolerance = 5e-4 * float(expected.abs().max()) if repo == GPT2 else 1e-3  # llama.cpp approximates GELU
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("dtype", "share"), [("float16", 0.005), ("bfloat16", 0.03), ("q8_0", 0.05), ("q4_0", 0.5)])
@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_every_dtype_runs(tmp_path, model_type, dtype, share):
    found, expected = logits_and_expected(save_tiny(tmp_path / "source", model_type), tmp_path, dtype)
    assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("repo", [PYTHIA, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_real_models_go_from_the_hub_with_full_verification(roomy_path, repo):
    result = convert(f"hf://{repo}", "gguf", roomy_path / "out", dtype="float32")
    assert result.verification.function and result.verification.drift
    # Prose, because on an emoji's bytes Pythia magnifies ggml's approximate GELU to 3e-4, in transformers too.
    prose = "Hello world, this is a test of the converter. It should give the same logits as the original model does."
    found, _ = llama_cpp_logits(result.folder, source := real_folder(repo), prose)
    ids = transformers.AutoTokenizer.from_pretrained(source)(prose).input_ids
    found, expected = found[: len(ids)], hf_logits(source, ids)  # with the model's own GELU, not ggml's
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("repo", [SMOLLM2, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_the_printed_line_answers_a_chat_prompt(roomy_path, repo):
    require("llama-cli")
    command = shlex.split(convert(f"hf://{repo}", "gguf", roomy_path / "my model", verify="none").usage)
    asking = [
        "-p",
        "What is the capital of France?",
        "--single-turn",
        "--temp",
        "0",
        "-n",
        "16",
        "-c",
        "256",
        "-t",
        "1",
    ]
    assert "Paris" in subprocess.check_output([*command, *asking], text=True, stdin=subprocess.DEVNULL, timeout=300)
