"""A merged adapter gives the logits of the library's own unmerged model."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import edit_json, load_hf
from support.training import FIXTURES, assert_same_logits, save_adapter, save_base

import ckptflow
from ckptflow.errors import InputError

BASES = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    **{name: {"model_type": name} for name in ("gpt2", "gpt_neox", "mixtral", "granitemoe", "gpt_oss")},
}
ENDS = ["embed_tokens", "lm_head"]
BOTH_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
FORMS = {
    "rslora with patterns": (
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {r"layers\.1\..*q_proj": 9, "q_proj": 2, "proj": 7},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 11},
        },
    ),
    "one layer": ("llama", {"layers_to_transform": [1], "init_lora_weights": "gaussian"}),
    "dora with embeddings": ("llama", {"use_dora": True, "target_modules": ["v_proj", *ENDS]}),
    "biases": ("biased", {"lora_bias": True, "bias": "all"}),
    "saved modules, resized": ("llama", {"modules_to_save": [*ENDS, "norm"], "vocab": 58}),
    "conv1d beside a linear head": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "conv1d with dora": ("gpt2", {"target_modules": ["c_proj", "c_fc"], "use_dora": True}),
    "a head of another name": ("gpt_neox", {"target_modules": ["query_key_value", "lm_head"]}),
    "tied, resized": ("tied", {"vocab": 58}),
    "tied, lora on the embedding, resized": ("tied", {"target_modules": ["embed_tokens"], "vocab": 58}),
    "tied, lora on the head": ("tied", {"target_modules": ["lm_head"]}),
    "tied, lora on both": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, saved embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head, resized": ("tied", {"modules_to_save": ["lm_head"], "vocab": 58}),
    "tied, saved together": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, trained tokens": ("tied", {"trainable_token_indices": [9, 3]}),
    "tied, trained new tokens": ("tied", {"trainable_token_indices": [55, 6], "vocab": 58}),
    "tied, tokens of each end": ("tied", {"trainable_token_indices": {"embed_tokens": [6], "lm_head": [4, 7]}}),
    "tied, tokens and lora on the head": ("tied", {"trainable_token_indices": [6], "target_modules": ["lm_head"]}),
    "experts stored apart": ("mixtral", {"target_modules": ["w1", "w3", "w2", "gate"]}),
    "experts stored under other names": ("granitemoe", BOTH_EXPERTS | {"alpha_pattern": {"down_proj": 13}}),
    "transposed experts": ("gpt_oss", BOTH_EXPERTS),
    "square experts alone": ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}
STILL_TIED = {"tied, resized", "tied, saved together", "tied, trained tokens", "tied, trained new tokens"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: save_base(tmp_path_factory.mktemp("base"), **settings) for name, settings in BASES.items()}


@pytest.fixture
def adapter(bases, tmp_path):
    save_adapter(bases["llama"], tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_lora(bases, tmp_path, form):
    base, settings = FORMS[form]
    expected = save_adapter(bases[base], tmp_path / "adapter", **settings)
    ckptflow.convert(tmp_path / "adapter", "hf", out := tmp_path / "out")
    assert_same_logits(out, expected)
    if base == "tied":
        assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (form in STILL_TIED)


def test_an_old_base_that_stores_its_tied_head_and_does_not_mention_the_tie(tmp_path):
    base = save_base(tmp_path / "base", "gpt2")
    torch.save(load_hf(base).state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    edit_json(base / "config.json", remove=["tie_word_embeddings"])
    expected = save_adapter(base, tmp_path / "adapter", target_modules=["c_fc"], trainable_token_indices=[6])
    ckptflow.convert(tmp_path / "adapter", "hf", tmp_path / "out")
    assert_same_logits(tmp_path / "out", expected)


def test_litgpts_lora(tmp_path):
    ckptflow.convert(FIXTURES / "litgpt/lora", "hf", tmp_path, base=FIXTURES / "litgpt/base")
    assert_same_logits(tmp_path, torch.from_numpy(np.load(FIXTURES / "litgpt/logits.npy")))


def test_native_is_the_dtype_of_the_base_and_rounds_once(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    save_adapter(base, tmp_path / "adapter", modules_to_save=["lm_head"])
    ckptflow.convert(tmp_path / "adapter", "hf", tmp_path / "wide", dtype="float32", verify="none")
    ckptflow.convert(tmp_path / "adapter", "hf", tmp_path / "native")
    wide, native = (load_file(tmp_path / name / "model.safetensors") for name in ("wide", "native"))
    torch.testing.assert_close(native, {name: tensor.bfloat16() for name, tensor in wide.items()}, rtol=0, atol=0)
    assert "`native` means the base's bfloat16" in (tmp_path / "native/manifest.json").read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA alters the base"),
        ({"init_lora_weights": "loftq"}, "LoftQ alters the base"),
        ({"init_lora_weights": "newer"}, "'newer': that is unknown"),
        ({"peft_type": "PROMPT_TUNING"}, "peft_type is PROMPT_TUNING"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is set"),
        ({"use_something_new": True}, "use_something_new is set"),
        ({"r": 4}, "has rank 3, but adapter_config.json says 4"),
        ({"use_dora": True}, "disagree with use_dora"),
        ({"rank_pattern": {"(": 2}}, "pattern .* is invalid"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, fields, message):
    edit_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(InputError, match=message):
        ckptflow.inspect(adapter)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intermediate_size": 44}, r"down_proj.weight is \[32, 44\] there, not \[32, 40\]"),
        ({"num_hidden_layers": 1}, "the base has no model.layers.1"),
        ({"num_hidden_layers": 3}, "targets model.layers.2.* nothing for that layer"),
    ],
)
def test_a_base_that_does_not_fit(adapter, tmp_path, settings, message):
    with pytest.raises(InputError, match=f"does not fit the base.*{message}"):
        ckptflow.inspect(adapter, base=save_base(tmp_path / "other", **settings))


def test_a_bias_that_the_base_has_no_place_for(bases, tmp_path):
    save_adapter(bases["llama"], tmp_path, lora_bias=True)
    with pytest.raises(InputError, match=r"lora_bias gives .* a bias"):
        ckptflow.inspect(tmp_path)


def test_an_adapter_saved_from_one_rank_of_zero_3(adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in load_file(path)}, path)
    with pytest.raises(InputError, match="gathered from every rank"):
        ckptflow.inspect(adapter)
