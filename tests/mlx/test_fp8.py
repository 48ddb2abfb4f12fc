"""`fp8`, against compressed-tensors and transformers."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from support.architectures import rows
from support.mlx import MODELS, TOKENS, error_of
from support.models import hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors

import ckptflow
from ckptflow import RefusalError


def compressed_by_the_library(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            low, high = module.weight.data.aminmax(dim=1, keepdim=True)
            module.weight_scale.data.copy_(calculate_qparams(low, high, scheme.weights)[0])
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    return model


def loaded(folder):
    """As a user loads it, insisting that every key fits."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.as_tensor(TOKENS)[None]).logits[0].float()


def assert_loads_with_the_stored_values(result, folder):
    """Without the rounding of activations, transformers must compute what it computes from the dequantised result."""
    model = loaded(result)
    assert logits(model).isfinite().all()
    for module in model.modules():
        module.quantization_enabled = False
    plain = convert(result, "hf", folder / "plain", dtype="float32", verify="none").folder
    assert error_of(logits(model), hf_logits(plain)) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_values_and_the_function_are_compressed_tensors_own(dtype, saved, tmp_path):
    result = convert(saved("llama", dtype), "hf", tmp_path / "fp8", dtype="fp8").folder
    expected = compressed_by_the_library(saved("llama", dtype))
    assert_same_bits(hf_tensors(result), expected.state_dict())
    assert torch.equal(logits(loaded(result)), logits(expected))


@pytest.mark.parametrize("name", ["qwen2", "granitemoe", "gpt_neox"])
def test_transformers_loads_it(name, saved, tmp_path):
    result = convert(saved(name), "hf", tmp_path / "fp8", dtype="fp8", max_shard_size="300kB").folder
    assert_loads_with_the_stored_values(result, tmp_path)


ONE_OF_EACH = {row.model_type: row for row in (*rows().values(), MODELS["codegen"]) if row.model_type != "gpt2"}


@pytest.mark.slow
@pytest.mark.parametrize("row", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_transformers_loads_every_architecture(row, tmp_path):
    source = save_tiny(tmp_path / "source", row.model_type, **row.settings)
    assert_loads_with_the_stored_values(convert(source, "hf", tmp_path / "fp8", dtype="fp8").folder, tmp_path)


def test_heads_embeddings_routers_and_fused_experts_stay_as_they_are(saved, tmp_path):
    result = convert(saved("granitemoe"), "hf", tmp_path / "fp8", dtype="fp8", verify="none")
    source, found = hf_tensors(saved("granitemoe")), hf_tensors(result.folder)
    kept = [name for name in source if not name.endswith("_proj.weight")]
    assert_same_bits({name: found[name] for name in kept}, {name: source[name] for name in kept})
    assert any("the experts, 8" in note for note in result.manifest.notes), result.manifest.notes
    assert ckptflow.verify(saved("granitemoe"), result.folder, threads=1).passed


def test_a_vision_tower_stays_as_it_is(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = MODELS["gemma3_text"].settings | {"vocab_size": 301, "num_key_value_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14})
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    result = convert(tmp_path / "source", "hf", tmp_path / "fp8", dtype="fp8").folder
    scaled = [name for name in hf_tensors(result) if name.endswith("weight_scale")]
    assert len(scaled) == 4 * 7 and all("language_model" in name for name in scaled)
    assert_loads_with_the_stored_values(result, tmp_path)


def test_the_config_is_the_librarys_preset(saved, tmp_path):
    result = convert(saved("llama"), "hf", tmp_path / "fp8", dtype="fp8", verify="none").folder
    stated = QuantizationConfig.model_validate(json.loads((result / "config.json").read_text())["quantization_config"])
    found, preset = stated.config_groups["group_0"], preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    assert (found.weights, found.input_activations) == (preset.weights, preset.input_activations)


def test_models_without_known_linear_layers_are_refused(saved, tmp_path):
    with pytest.raises(RefusalError, match="Conv1D"):
        convert(saved("gpt2"), "hf", tmp_path / "fp8", dtype="fp8")
    with pytest.raises(RefusalError, match=r"which tensors are linear layers.*starcoder2"):
        convert(save_tiny(tmp_path / "source", "starcoder2"), "hf", tmp_path / "fp8", dtype="fp8")
