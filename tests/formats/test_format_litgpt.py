"""LitGPT folders that we would not write ourselves. tests/programs holds the rest against LitGPT itself."""

import pytest
import torch
from support.architectures import rows
from support.models import hf_logits, save_tiny
from support.routes import assert_same_bits, convert, edit_yaml, hf_tensors, index_of, rewrite_torch, rope

from ckptflow import InputError, RefusalError


def by_group(tensors):
    for name in [name for name in tensors if ".attn.qkv." in name]:
        query, key, value = (part.unflatten(0, (2, -1)) for part in tensors.pop(name).split([96, 32, 32]))
        tensors[name.replace("qkv", "attn")] = torch.cat([query, key, value], dim=1).flatten(0, 1)
    return tensors


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("change", [by_group, lambda tensors: {"model": tensors, "iter_num": 7}], ids=["old", "nested"])
def test_older_and_training_checkpoints_are_read(tmp_path, model_type, change):
    source = save_tiny(tmp_path / "source", model_type)
    folder = convert(source, "litgpt", tmp_path / "litgpt").folder
    rewrite_torch(folder / "lit_model.pth", change)
    assert_same_bits(hf_tensors(convert(folder, "hf", tmp_path / "back").folder), hf_tensors(source))


def test_a_condense_ratio_is_linear_scaling(tmp_path):
    source = save_tiny(tmp_path / "source", **rope("linear", factor=4.0))
    folder = convert(source, "litgpt", tmp_path / "litgpt").folder
    edit_yaml(folder / "model_config.yaml", rope_adjustments=None, rope_condense_ratio=4)
    assert torch.equal(hf_logits(convert(folder, "hf", tmp_path / "back").folder), hf_logits(source))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", "Gemma-2b"),
        ("parallel_residual", True),
        ("mlp_class_name", "GptNeoxMLP"),
        ("final_logit_softcapping", 30.0),
        ("norm_1", False),
        ("rope_interleave", True),
        ("rope_adjustments", {"factor": 4.0, "beta_fast": 32.0}),
    ],
)
def test_other_architectures_are_refused(tmp_path, field, value):
    folder = convert(save_tiny(tmp_path / "source"), "litgpt", tmp_path / "litgpt", verify="none").folder
    edit_yaml(folder / "model_config.yaml", **{field: value})
    with pytest.raises(InputError, match=field):
        index_of(folder)


def test_a_bias_that_litgpt_would_give_the_experts_too_is_refused(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe", **rows()["qwen3_moe"].settings, attention_bias=True)
    with pytest.raises(RefusalError, match="every expert a bias"):
        convert(source, "litgpt", tmp_path / "out")
