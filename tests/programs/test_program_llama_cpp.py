"""llama.cpp itself runs our files, and we verify the ones that it quantises."""

import subprocess

import gguf
import pytest
import tokenizers
import torch
from support.models import GPT2, SMOLLM2, hf_logits, save_tiny
from support.programs import require
from support.routes import convert, real_folder, rope

import ckptflow

TEXT = "def f(x):\n    return x**2  # I'LL add  12 to 1234567, naïve café, 日本語のテキスト 🙂"
EXACT = ("-c", "512", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off")


def logits_and_expected(source, root, dtype="float32"):
    """llama.cpp's logits on our file, and transformers' on the source, once their token ids agree."""
    program, tokenizer = require("llama-results"), tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    # llama-results aborts on an odd vocabulary unless the tokens are a multiple of four.
    text = next(text for n in range(8) if len(tokenizer.encode(text := TEXT + " a" * n + "!" * (n > 3))) % 4 == 0)
    model = convert(source, "gguf", root / "out", dtype=dtype, verify="none").folder / "model.gguf"
    subprocess.run(
        [program, "-m", model, "-p", text, "-o", root / "answer.gguf", *EXACT], check=True, capture_output=True
    )
    answer = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(root / "answer.gguf").tensors}
    ids = tokenizer.encode(text).ids
    assert answer["tokens"].tolist() == ids
    return answer["logits"].reshape(len(ids), -1), hf_logits(source, ids)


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


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_llama_quantize_makes_our_blocks_and_its_file_verifies(tmp_path, dtype):
    source, theirs = save_tiny(tmp_path / "source", **rope("llama3")), tmp_path / "theirs.gguf"
    plain, ours = (convert(source, "gguf", tmp_path / to, dtype=to).folder / "model.gguf" for to in ("float32", dtype))
    subprocess.run([require("llama-quantize"), "--pure", plain, theirs, dtype, "1"], check=True, capture_output=True)
    found, expected = ({t.name: t.data.tobytes() for t in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    assert found == expected
    record = ckptflow.verify(source, theirs, threads=1)
    assert record.passed and record.drift.kl > 0, record.verdict
