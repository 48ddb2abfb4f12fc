"""From `hf` to `hf`, any causal model of transformers is run, whether or not a declaration describes it."""

import re
from functools import partial

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file
from support.faults import Run
from support.models import hf_logits, save_tiny
from support.routes import convert, hf_tensors, index_of

from ckptflow.plan.view import View
from ckptflow.records.settings import Target
from ckptflow.verification.network import lazy

# Each uses its weights in another way.
MODELS = {
    "opt": {"ffn_dim": 160, "word_embed_proj_dim": 64},  # projections at both ends, and shifted positions
    "bloom": {},  # no positions at all
    "mamba": {},  # a convolution, and no attention
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},  # experts apart in the files
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2},  # experts transposed, with biases; sinks
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 64},  # all experts in one product
    "gemma2": {"final_logit_softcapping": 2.0},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_the_drift_is_what_transformers_whole_model_shows(tmp_path, model_type):
    source = save_tiny(tmp_path / "source", model_type, **MODELS[model_type])
    result = convert(source, "hf", tmp_path / "out", dtype="bfloat16")
    drift = result.verification.drift
    before, after = (hf_logits(folder, drift.tokens) for folder in (source, result.folder))
    assert drift.max_error == pytest.approx(float((before - after).abs().max()), rel=0.01)


def with_zeros_for(name, source, folder):
    run = Run(partial(index_of, source), Target("hf"), folder)
    run.convert(change=lambda tensors: [replace(t, view=View(t.view.shape)) if name in t.name else t for t in tensors])
    return run.verdict()


def test_a_wrong_tensor_of_an_undeclared_model_shows_in_the_logits(tmp_path):
    source = save_tiny(tmp_path / "source", "opt", **MODELS["opt"])
    assert re.search("logits differ.*layer 1", with_zeros_for("layers.1.fc2.weight", source, tmp_path / "out"))


def test_a_wrapper_runs_its_text_tower_and_its_vision_tower_is_compared(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = sizes | {"model_type": "llama", "vocab_size": 301}, sizes | {"model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_id=300)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(source := tmp_path / "source")
    assert convert(source, "hf", tmp_path / "out", dtype="float16").verification.drift.kl > 0
    assert "not the source's: model.vision_tower" in with_zeros_for("mlp.fc1.weight", source, tmp_path / "wrong")


def test_a_value_head_and_a_mask_of_infinities_travel_and_are_compared(tmp_path):
    source = save_tiny(tmp_path / "source", "gpt_neox")
    mask = {"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-torch.inf)}
    tensors = {name: tensor.clone() for name, tensor in hf_tensors(source).items()}
    save_file(tensors | mask | {"v_head.summary.weight": torch.ones(1, 96)}, source / "model.safetensors")
    assert convert(source, "hf", tmp_path / "out", dtype="float16").verification.function
    assert "not the source's: v_head.summary.weight" in with_zeros_for("v_head", source, tmp_path / "wrong")
    run = Run(partial(index_of, source), Target("hf"), tmp_path / "lost")
    run.convert(change=lambda tensors: [tensor for tensor in tensors if "v_head" not in tensor.name])
    assert "missing: v_head.summary.weight" in run.verdict()


def test_a_model_that_cannot_run_in_bounded_memory_gets_the_storage_check_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_MOST_VALUES_WHOLE", 500)  # less than its state matrix has
    record = convert(save_tiny(tmp_path / "source", "mamba"), "hf", tmp_path / "out", dtype="float16").verification
    assert re.match("passed the storage check only: .*A_log at once, which is too large", record.verdict)
    assert record.function is None and record.storage.values
