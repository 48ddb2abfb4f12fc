"""LitGPT itself loads our folders, and we read the one that its converter writes."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
from support.models import ROOT, SMOLLM2, edit_json, hf_logits, save_tiny
from support.programs import require
from support.routes import assert_same_bits, convert, hf_tensors, real_folder, rope
from transformers import AutoTokenizer

import ckptflow
from ckptflow.formats.litgpt.prompt_style import STYLES

JOB = {"tokens": list(range(3, 300, 3)), "text": "def f(x):  12345 café 日本語 🙂"}
QUESTION = "What is the capital of France?"
TINY = {
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, "rms_norm_eps": 1e-6}),
    "llama3": ("llama", rope("llama3", 5e5, original_max_position_embeddings=64)),
    "linear": ("llama", rope("linear", 1234.5, factor=2.5)),
    "biases": ("llama", {"attention_bias": True}),
}


def flagged(folder):
    """Saved after a call that truncated and padded, with a BOS that only the config asks for."""
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    tokenizer("a", truncation=True, max_length=16, padding="max_length")
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    return folder


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The folder that LitGPT converted, and for each model its source and our result with LitGPT's answer."""
    python, root = Path(require("litgpt")).resolve().parent / "python", tmp_path_factory.mktemp("litgpt")
    sources = {name: save_tiny(root / name, model_type, **settings) for name, (model_type, settings) in TINY.items()}
    sources["flagged"] = flagged(save_tiny(root / "flagged"))
    sources["real"] = real_folder(SMOLLM2)
    results = {name: convert(source, "litgpt", root / f"{name}-out", verify="none") for name, source in sources.items()}
    ours = {name: result.folder for name, result in results.items()}
    for folder in ours.values():
        (folder / "job.json").write_text(json.dumps(JOB))
    styles = [style.name for style in STYLES]
    edit_json(ours["real"] / "job.json", question=QUESTION, usage=results["real"].usage, styles=styles)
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


def test_litgpt_follows_the_flags_and_does_not_truncate(ran):
    _, sources, ours = ran
    ids = torch.load(ours["flagged"] / "answer.pt", weights_only=True)["ids"].tolist()
    assert ids == AutoTokenizer.from_pretrained(sources["flagged"], add_bos_token=True)(JOB["text"]).input_ids
    assert (ids[0], len(ids) > 17) == (299, True)


def test_smollm2_is_prompted_as_its_template_says_and_answers(ran):
    _, sources, ours = ran
    answer = torch.load(ours["real"] / "answer.pt", weights_only=True)
    messages = [{"role": "user", "content": QUESTION}]
    expected = AutoTokenizer.from_pretrained(sources["real"]).apply_chat_template(messages, add_generation_prompt=True)
    assert answer["prompt"].tolist() == expected.input_ids
    assert answer["reply"] == "The capital of France is Paris."
    assert answer["styles"] == {style.name: style.preamble + style.turn for style in STYLES}


@pytest.mark.slow
def test_the_template_name_and_style_survive_fine_tuning(tmp_path):
    source = save_tiny(tmp_path / "source", max_position_embeddings=600)
    edit_json(source / "tokenizer_config.json", remove=["chat_template"])
    (source / "chat_template.jinja").write_text("{{ messages }}!")
    start = convert(source, "litgpt", tmp_path / "start", verify="none").folder
    (tmp_path / "data.json").write_text(json.dumps([{"instruction": "Say a.", "output": "a"}] * 4))
    data = ["--data", "JSON", "--data.json_path", "data.json", "--data.val_split_fraction", "0.5"]
    short = ["--train.max_steps", "1", "--train.global_batch_size", "1", "--eval.max_new_tokens", "1"]
    command = [require("litgpt"), "finetune_full", start, "--out_dir", "run", "--precision", "32-true"]
    subprocess.run([*command, *data, "--data.num_workers", "0", *short], cwd=tmp_path, check=True)
    tuned = tmp_path / "run/final"
    (tuned / "model_config.yaml").write_text((tuned / "model_config.yaml").read_text().replace("converted", "pirate"))
    again = convert(tuned, "litgpt", tmp_path / "again").folder
    assert "litgpt.prompts.Alpaca" in (again / "prompt_style.yaml").read_text()
    assert "name: pirate" in (again / "model_config.yaml").read_text()
    assert (
        AutoTokenizer.from_pretrained(convert(again, "hf", tmp_path / "back").folder).chat_template == "{{ messages }}!"
    )
