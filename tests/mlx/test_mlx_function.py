"""mlx-lm must compute from a float result what transformers computes from the source, or the model is refused."""

import json
import re

import pytest
import transformers
from support.architectures import FLOAT32_NOISE, rows
from support.mlx import MODELS, RECURRENCE, case, error_of, mlx_logits
from support.models import edit_json, hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors, rope

import ckptflow
from ckptflow import RefusalError
from ckptflow.formats.mlx.model_files import MODEL_FILES

pytest.importorskip("mlx_lm", reason="MLX has no wheel for this platform")

YARN = {"factor": 4.0, "original_max_position_embeddings": 50}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FULL, LOCAL = "full_attention", "sliding_attention"
FACTORS = [1 + n / 2 for n in range(12)]


def longrope(short):
    factors = rope("longrope", short_factor=short, long_factor=FACTORS, partial_rotary_factor=0.75)
    return factors | {"original_max_position_embeddings": 50}


def variant(folder, name, changes):
    model_type, settings, _ = MODELS[name]
    if "rope_parameters" in changes:
        settings = {key: value for key, value in settings.items() if not key.startswith("rope_")}
    return save_tiny(folder / "source", model_type, **settings | changes)


def test_every_architecture_that_is_offered_is_held_against_mlx_lm():
    assert MODELS.keys() == MODEL_FILES.keys()


@pytest.mark.parametrize("name", list(map(case, MODELS)))
def test_mlx_lm_gives_transformers_logits_and_so_does_the_way_back(name, saved, tmp_path):
    result = convert(saved(name), "mlx", tmp_path / "mlx")
    assert error_of(mlx_logits(result.folder), expected := hf_logits(saved(name))) < MODELS[name].error
    back = convert(result.folder, "hf", tmp_path / "hf").folder
    assert error_of(hf_logits(back), expected) < MODELS[name].error


EXPRESSED = {
    "llama3 scaling": ("llama", rope("llama3", 5e5, original_max_position_embeddings=50)),
    "dynamic scaling": ("llama", rope("dynamic", factor=2.0)),
    "yarn": ("qwen2", rope("yarn", **YARN, beta_fast=8.0)),
    "yarn's attention factor": ("qwen3", rope("yarn", **YARN, attention_factor=1.7)),
    "yarn with an mscale that transformers ignores": ("llama", rope("yarn", **YARN, mscale=3.0)),
    "yarn with both mscales": ("llama", rope("yarn", **YARN, mscale=3.0, mscale_all_dim=0.5)),
    "keys that only mlx-lm obeys": ("llama", {"rope_traditional": True, "model_file": "x.py", "sliding_window": 5}),
    "a bias that the class ignores": ("mistral", {"attention_bias": True}),
    "a window as long as the context": ("mistral", {"sliding_window": 200}),
    "no biases where mlx-lm has them": ("gpt_neox", {"attention_bias": False, "hidden_act": "gelu_fast"}),
    "a tie that mlx-lm lacks": ("gpt_neox", {"tie_word_embeddings": True, "use_parallel_residual": False}),
    "a tied GPT-J": ("gptj", {"tie_word_embeddings": True}),
    "an untied Gemma": ("gemma3_text", {"tie_word_embeddings": False}),
    "an mscale_all_dim alone": ("deepseek_v3", rope("yarn", **YARN, mscale_all_dim=0.6)),
    "yarn inside rope_parameters": ("ministral3", rope("yarn", **YARN, attention_factor=1.7, llama_4_scaling_beta=0.2)),
    "yarn on part of a head": ("qwen3_5_text", rope("yarn", **YARN, partial_rotary_factor=0.5)),
    "a window in the layers without RoPE": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "longrope with one set of factors": ("phi3", longrope(FACTORS)),
    "no biases in gpt-oss": ("gpt_oss", {"attention_bias": False}),
    "only full layers": ("gemma3_text", {"layer_types": [FULL] * 4}),
}


@pytest.mark.parametrize(("name", "changes"), EXPRESSED.values(), ids=EXPRESSED)
def test_a_setting_is_spelled_so_that_mlx_lm_obeys_it(name, changes, tmp_path):
    source = variant(tmp_path, name, changes)
    result = convert(source, "mlx", tmp_path / "mlx")
    assert error_of(mlx_logits(result.folder), hf_logits(source)) < MODELS[name].error


REFUSED = {
    "hidden_act is gelu": ("llama", {"hidden_act": "gelu"}),
    "truncate false": ("llama", rope("yarn", **YARN, truncate=False)),
    "sliding_window is 9": ("mistral", {"sliding_window": 9}),
    "sliding_window is 9, shorter": ("qwen3", SLIDING),
    "head_dim is 64": ("qwen2", {"head_dim": 64}),
    "head_dim is 16": ("granite", {"head_dim": 16}),
    "attention_bias is True": ("qwen3", {"attention_bias": True}),
    "final_logit_softcapping is 5": ("gemma3_text", {"final_logit_softcapping": 5.0}),
    "layer_types has full_attention at layer 0": ("gemma3_text", {"layer_types": [FULL, LOCAL, LOCAL, FULL]}),
    "layer_types has no full_attention": ("gemma3_text", {"sliding_window_pattern": 6}),
    "long_factor the format would use for short texts": ("phi3", longrope([1.0] * 12)),
    "sliding_window is 30": ("gemma2", {"sliding_window": 30}),
    "attn_logit_softcapping is None": ("gemma2", {"attn_logit_softcapping": None}),
    "rope_scaling is {": ("qwen3_moe", rope("yarn", **YARN)),
    "norm_topk_prob is True": ("qwen2_moe", {"norm_topk_prob": True}),
    "norm_topk_prob is true": ("glm4_moe", {"num_experts_per_tok": 1}),
    "swiglu_limit is 3": ("gpt_oss", {"swiglu_limit": 3.0}),
    "rope_interleave is False": ("deepseek_v3", {"rope_interleave": False}),
    "num_experts_per_tok is 2": ("llama4_text", {"num_experts_per_tok": 2}),
    "rms_norm_eps is above": ("llama4_text", {"rms_norm_eps": 1e-3}),
    "needs a layer of": ("olmo3", {"num_hidden_layers": 3}),
    "tie_word_embeddings is False": ("gpt2", {"tie_word_embeddings": False}),
    "scale_attn_weights is False": ("gpt2", {"scale_attn_weights": False}),
    "n_inner is 100": ("gptj", {"n_inner": 100}),
    "intermediate_size is 320": ("gpt_neox", {"intermediate_size": 320}),
    "hidden_act is no GELU": ("gpt_neox", {"hidden_act": "relu"}),
    "rope_scaling is": ("gpt_neox", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_mlx_lm_would_ignore_is_refused_by_name(reason, tmp_path):
    with pytest.raises(RefusalError, match=f"mlx cannot hold this model: .*{re.escape(reason)}"):
        convert(variant(tmp_path, *REFUSED[reason]), "mlx", tmp_path / "mlx")


def test_qwen3_5_needs_qwens_way_of_splitting_text(tmp_path):
    source = variant(tmp_path, "qwen3_5_text", {"tokenizer": True})
    with pytest.raises(RefusalError, match="splits text by Qwen's rule"):
        convert(source, "mlx", tmp_path / "mlx")
    transformers.Qwen3_5Tokenizer.from_pretrained(source).save_pretrained(source)
    folders, text = (source, convert(source, "mlx", tmp_path / "mlx").folder), "In 2024, 12345 tokens"
    expected, found = (transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids for folder in folders)
    assert found == expected


def test_an_architecture_without_an_entry_is_refused_by_name(saved, tmp_path, monkeypatch):
    monkeypatch.delitem(MODEL_FILES, "qwen2")
    with pytest.raises(RefusalError, match="'qwen2', which ckptflow has not checked against mlx-lm"):
        convert(saved("qwen2"), "mlx", tmp_path / "mlx")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, row in rows().items() if row.settings.get("wrapper")])
def test_the_text_tower_of_a_multimodal_model(name, tmp_path):
    model_type, settings, _ = rows()[name]
    held = {
        "llama4_text": {"num_experts_per_tok": 1},
        "gemma3_text": {"hidden_size": 144, "final_logit_softcapping": None},
    }.get(model_type, {})
    source = save_tiny(tmp_path / "source", model_type, **settings | held)
    result = convert(source, "mlx", tmp_path / "mlx")
    assert any("only the text model" in note for note in result.manifest.notes)
    assert error_of(mlx_logits(result.folder), hf_logits(source)) < RECURRENCE


def test_mlx_lms_own_multimodal_folder_is_verified_and_read(tmp_path):
    from mlx_lm import convert as mlx_lm_convert

    model_type, settings, _ = rows()["ministral3, multimodal"]
    source = save_tiny(tmp_path / "source", model_type, **settings | {"tie_word_embeddings": False})
    edit_json(source / "config.json", tie_word_embeddings=False)
    mlx_lm_convert(str(source), tmp_path / "mlx-lm")
    record = ckptflow.verify(source, tmp_path / "mlx-lm", threads=1)
    assert record.passed, record.verdict
    assert (
        error_of(hf_logits(convert(tmp_path / "mlx-lm", "hf", tmp_path / "hf").folder), hf_logits(source))
        < FLOAT32_NOISE
    )


def test_a_window_is_got_round_by_shortening_the_context(tmp_path):
    source = variant(tmp_path, "gemma2", {"sliding_window": 50})
    result = convert(source, "mlx", tmp_path / "mlx", overrides={"context": 50})
    assert error_of(mlx_logits(result.folder), hf_logits(source)) < FLOAT32_NOISE


def test_a_gguf_becomes_mlx(saved, tmp_path):
    gguf = convert(saved("granitemoe"), "gguf", tmp_path / "gguf", verify="none").folder
    result = convert(gguf, "mlx", tmp_path / "mlx")
    assert error_of(mlx_logits(result.folder), hf_logits(saved("granitemoe"))) < FLOAT32_NOISE


def test_a_folder_that_mlx_lm_runs_wrongly_fails_verification_and_is_still_a_source(saved, tmp_path):
    """mlx-lm's converter copies transformers 5's `rope_parameters`, which its LLaMA never reads."""
    from mlx_lm import convert as mlx_lm_convert

    source, theirs = saved("llama"), tmp_path / "mlx-lm"
    mlx_lm_convert(str(source), theirs)
    assert error_of(mlx_logits(theirs), hf_logits(source)) > 0.01
    assert "RoPE frequencies differ" in ckptflow.verify(source, theirs, threads=1).verdict
    back = convert(theirs, "hf", tmp_path / "back").folder
    assert_same_bits(hf_tensors(back), hf_tensors(source))
    assert json.loads((back / "config.json").read_text())["rope_theta"] == 700

    edit_json(theirs / "config.json", rope_theta=700.0)
    assert ckptflow.verify(source, theirs, threads=1).passed
    edit_json(theirs / "config.json", rope_traditional=True)
    assert not ckptflow.verify(source, theirs, threads=1).passed
    with pytest.raises(ckptflow.InputError, match="rope_traditional"):
        convert(theirs, "hf", tmp_path / "refused")
