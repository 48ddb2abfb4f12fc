"""LitGPT itself loads our folders, and we read the one that its converter writes."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
from support.models import ROOT, SMOLLM2, hf_logits, save_tiny
from support.programs import require
from support.routes import assert_same_bits, convert, hf_tensors, real_folder, rope

import ckptflow

JOB = {"tokens": list(range(3, 300, 3)), "text": "def f(x):  12345 café 日本語 🙂"}
TINY = {
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, "rms_norm_eps": 1e-6}),
    "llama3": ("llama", rope("llama3", 5e5, original_max_position_embeddings=64)),
    "linear": ("llama", rope("linear", 1234.5, factor=2.5)),
    "biases": ("llama", {"attention_bias": True}),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The folder that LitGPT converted, and for each model its source and our result with LitGPT's answer."""
    python, root = Path(require("litgpt")).resolve().parent / "python", tmp_path_factory.mktemp("litgpt")
    sources = {name: save_tiny(root / name, model_type, **settings) for name, (model_type, settings) in TINY.items()}
    sources["real"] = real_folder(SMOLLM2)
    ours = {
        name: convert(source, "litgpt", root / f"{name}-out", verify="none").folder for name, source in sources.items()
    }
    for folder in ours.values():
        (folder / "job.json").write_text(json.dumps(JOB))
    theirs = shutil.copytree(sources["real"], root / SMOLLM2)
    subprocess.run([python, "-P", ROOT / "tests/support/litgpt_runner.py", theirs, *ours.values()], check=True)
    (theirs / "model.safetensors").unlink()
    yield theirs, sources, ours
    shutil.rmtree(root)


@pytest.mark.parametrize("name", [*TINY, "real"])
def test_litgpt_gives_transformers_logits_and_ids(ran, name):
    _, sources, ours = ran
    answer = torch.load(ours[name] / "answer.pt", weights_only=True)
    torch.testing.assert_close(answer["logits"], hf_logits(sources[name], JOB["tokens"]), atol=1e-3, rtol=0)
    tokenizer = tokenizers.Tokenizer.from_file(str(sources[name] / "tokenizer.json"))
    assert answer["ids"].tolist() == tokenizer.encode(JOB["text"]).ids


def test_litgpts_own_conversion_verifies_and_comes_back(ran, roomy_path):
    theirs, sources, _ = ran
    record = ckptflow.verify(sources["real"], theirs, threads=1)
    assert record.passed, record.verdict
    back = convert(theirs, "hf", roomy_path / "back", verify="tensors").folder
    assert_same_bits(hf_tensors(back), hf_tensors(sources["real"]))
