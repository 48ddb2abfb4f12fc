"""Every ordered pair of formats in each family."""

import pytest
import torch
from support.models import hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors, index_of, rope, unrecorded

from ckptflow import RefusalError
from ckptflow.formats import FORMATS

FAMILIES = {
    "llama": ["hf", "litgpt", "meta", "lit-llama", "gguf"],
    "gpt2": ["hf", "llmc", "gguf"],
    "gptj": ["hf", "gptj", "codegen"],
}
OLD, OTHERS = ("lit-llama", "meta"), ("lit-llama", "meta", "litgpt", "gguf")
UNPADDED = {"vocab_size": 320, "intermediate_size": 256, "num_key_value_heads": 6}
YARN = {"factor": 4.0, "original_max_position_embeddings": 50}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}

# name: model_type, its settings, and the formats that refuse it by the field that they name
VARIANTS = {
    "llama": ("llama", {}, {}),
    "unpadded": ("llama", UNPADDED, {}),
    "unpadded, tied, bfloat16": ("llama", UNPADDED | {"tie_word_embeddings": True, "dtype": torch.bfloat16}, {}),
    "eps": ("llama", {"rms_norm_eps": 1e-6}, {}),
    "wide MLP": ("llama", {"intermediate_size": 288}, {"intermediate_size": ["lit-llama"]}),
    "theta": ("llama", rope("default", 5e5), {"rope_theta": ["lit-llama"]}),
    "llama3": ("llama", rope("llama3") | {"max_position_embeddings": 131072}, {"rope_scaling": ["lit-llama"]}),
    "llama3 by 32": ("llama", rope("llama3", factor=32.0), {"rope_scaling": OLD}),
    "linear": ("llama", rope("linear", factor=2.5), {"rope_scaling": OLD}),
    "yarn": ("llama", rope("yarn", **YARN), {"rope_scaling": (*OLD, "litgpt")}),
    "tuned yarn": ("llama", rope("yarn", **YARN, beta_fast=4.0), {"rope_scaling": OTHERS}),
    "dynamic": ("llama", rope("dynamic", factor=2.0), {"rope_scaling": OTHERS}),
    "gelu": ("llama", {"hidden_act": "gelu"}, {"hidden_act": (*OLD, "gguf")}),
    "head_dim": ("llama", {"head_dim": 32}, {"head_dim": OLD}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": OLD}),
    "attention biases": ("llama", {"attention_bias": True}, {"attention_bias": OLD}),
    "mistral": ("mistral", {}, {}),
    "mistral, idle window": ("mistral", {"sliding_window": 200}, {}),
    "mistral, window": ("mistral", {"sliding_window": 9}, {"sliding_window": (*OLD, "gguf")}),
    "mistral, odd width": ("mistral", {"hidden_size": 100}, {"head_dim": OLD}),
    "qwen2": ("qwen2", {}, {"attention_bias": OLD}),
    "qwen2, some windows": ("qwen2", SOME_WINDOWS, {"sliding_window": (*OLD, "gguf")}),
    "qwen2, head_dim": ("qwen2", {"head_dim": 32}, {"head_dim": (*OLD, "gguf")}),
    "qwen2, llama3": ("qwen2", rope("llama3"), {"attention_bias": OLD, "rope_scaling": ["gguf"]}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, {"q_norm": OLD}),
    "qwen3, biases": ("qwen3", {"attention_bias": True}, {"attention_bias": (*OLD, "gguf")}),
    "gpt2": ("gpt2", {}, {}),
    "gpt2, bfloat16": ("gpt2", {"dtype": torch.bfloat16, "vocab_size": 384}, {}),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False}, {"tie_word_embeddings": ["llmc"]}),
    "gpt2, MLP": ("gpt2", {"n_inner": 160}, {"n_inner": ["llmc"]}),
    "gpt2, eps": ("gpt2", {"layer_norm_epsilon": 1e-6}, {"layer_norm_epsilon": ["llmc"]}),
    "gpt2, gelu": ("gpt2", {"activation_function": "gelu"}, {"activation_function": ["llmc", "gguf"]}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False}, {"scale_attn_weights": ["llmc", "gguf"]}),
    "gpt2, by layer": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_by_inverse_layer_idx": ["llmc", "gguf"]},
    ),
    "gptj": ("gptj", {}, {}),
    "gptj, 6 heads": ("gptj", {"n_head": 6}, {"n_head": ["codegen"]}),
    "codegen, tied": ("codegen", {"tie_word_embeddings": True, "n_inner": 160}, {}),
}
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".bin", ".gguf")
ZERO_BIASES = {("attention biases", "litgpt"), ("qwen3, biases", "litgpt")}
# LitGPT's zero biases make a mix that no class of transformers has.
LATER_REFUSALS = {("qwen3, biases", "litgpt"): {"hf": "mlp_bias"}}


def is_reshaped(name, format):
    """Whether the format pads, repeats or folds this variant, so that other bits come back."""
    return not name.startswith("unpadded") if format == "lit-llama" else (name, format) in ZERO_BIASES


def weight_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES}


def assert_refused(source, target, field, able, output, **options):
    with pytest.raises(RefusalError) as refusal:
        convert(source, target, output, **options)
    reasons, formats = str(refusal.value).split("cannot hold this model: ")[1].split(". Formats that can: ")
    assert field in reasons
    assert set(formats.split(", ")) - {"mlx"} == set(able)
    assert not output.exists()


@pytest.mark.parametrize("name", VARIANTS)
def test_every_pair_converts_and_verifies_or_is_refused_by_name(roomy_path, name):
    model_type, settings, by_field = VARIANTS[name]
    original = save_tiny(roomy_path / "original", model_type, **settings)
    model, logits = index_of(original).model, hf_logits(original)
    dtype = "bfloat16" if "dtype" in settings else "native"  # `native` would keep GGUF's float32 norms
    formats = FAMILIES[model.summary["family"]]
    refusals = {format: field for field in by_field for format in by_field[field]}
    able = (to for to in formats if to not in refusals)
    direct = {to: convert(original, to, roomy_path / to, dtype=dtype, verify="none").folder for to in able}
    assert_same_bits(hf_tensors(direct["hf"]), hf_tensors(original))

    for source, folder in direct.items():
        options = {"dtype": dtype, "overrides": unrecorded(source, model)}
        refused = refusals | LATER_REFUSALS.get((name, source), {})
        for target in formats:
            output = roomy_path / f"{source} to {target}"
            if target in refused:
                assert_refused(folder, target, refused[target], set(formats) - set(refused), output, **options)
                continue
            assert convert(folder, target, output, **options).verification.function
            if (output / "config.json").exists():
                torch.testing.assert_close(hf_logits(output)[:, : model.vocab], logits, atol=2e-5, rtol=0)
            if target == source or not is_reshaped(name, source):
                # Whatever the way, the same bytes. `hf` keeps the choice between gptj and codegen.
                alike = source if target == "hf" and source in ("gptj", "codegen") else target
                assert weight_bytes(output) == weight_bytes(direct[alike]), output.name


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gptj"])
def test_a_format_of_another_family_is_refused(tmp_path, model_type):
    source = save_tiny(tmp_path / "source", model_type)
    for target in FORMATS.keys() - {*FAMILIES[model_type], "mlx"}:
        with pytest.raises(RefusalError, match=f"of the {model_type} family.*Formats that can: .*hf"):
            convert(source, target, tmp_path / target)


@pytest.mark.parametrize("target", [*OLD, "gguf"])
def test_a_context_cut_to_the_window_opens_the_formats_without_one(tmp_path, target):
    source = save_tiny(tmp_path / "source", "mistral", sliding_window=70)
    assert max(convert(source, target, tmp_path / "out", overrides={"context": 70}).verification.positions) == 69
