"""`fp8`, against compressed-tensors and transformers."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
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


def loaded(folder, attention=None):
    """As a user loads it, insisting that every key fits."""
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = (
        transformers.AutoModelForCausalLM
        if config.get_text_config() is config
        else transformers.AutoModelForImageTextToText
    )
    model, info = auto.from_pretrained(folder, output_loading_info=True, attn_implementation=attention)
    assert not any(info.values()), info
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.as_tensor(TOKENS)[None]).logits[0].float()


def assert_loads_with_the_stored_values(result, folder, verify="none"):
    """Without the rounding of activations, transformers must compute what it computes from the dequantised result."""
    model = loaded(result, "eager")  # the only one that caps its scores
    assert logits(model).isfinite().all()
    for module in model.modules():
        module.quantization_enabled = False
    plain = convert(result, "hf", folder / "plain", dtype="float32", verify=verify).folder
    assert error_of(logits(model), hf_logits(plain)) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_values_and_the_function_are_compressed_tensors_own(dtype, saved, tmp_path):
    result = convert(saved("llama", dtype), "hf", tmp_path / "fp8", dtype="fp8").folder
    expected = compressed_by_the_library(saved("llama", dtype))
    assert_same_bits(hf_tensors(result), expected.state_dict())
    assert torch.equal(logits(loaded(result)), logits(expected))


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_neox"])
def test_transformers_loads_it(name, saved, tmp_path):
    result = convert(saved(name), "hf", tmp_path / "fp8", dtype="fp8", max_shard_size="300kB").folder
    assert_loads_with_the_stored_values(result, tmp_path)


def test_llama_4_has_its_experts_apart_in_fp8_and_fused_when_dequantised(tmp_path):
    model_type, settings, _ = rows()["llama4, multimodal"]
    result = convert(save_tiny(tmp_path / "source", model_type, **settings), "hf", tmp_path / "fp8", dtype="fp8").folder
    assert "language_model.model.layers.1.feed_forward.experts.6.up_proj.weight_scale" in hf_tensors(result)
    assert_loads_with_the_stored_values(result, tmp_path, verify="full")


ONE_OF_EACH = {
    " in ".join(filter(None, (row.model_type, row.settings.get("wrapper")))): row
    for row in (*rows().values(), MODELS["codegen"])
    if row.model_type != "gpt2"
}


@pytest.mark.slow
@pytest.mark.parametrize("row", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_transformers_loads_every_architecture(row, tmp_path):
    source = save_tiny(tmp_path / "source", row.model_type, **row.settings)
    result = convert(source, "hf", tmp_path / "fp8", dtype="fp8", verify="tensors").folder
    assert_loads_with_the_stored_values(result, tmp_path)


def test_heads_embeddings_routers_and_fused_experts_stay_as_they_are(saved, tmp_path):
    result = convert(saved("granitemoe"), "hf", tmp_path / "fp8", dtype="fp8", verify="none")
    source, found = hf_tensors(saved("granitemoe")), hf_tensors(result.folder)
    kept = [name for name in source if not name.endswith("_proj.weight")]
    assert_same_bits({name: found[name] for name in kept}, {name: source[name] for name in kept})
    assert any("the experts, 8" in note for note in result.manifest.notes), result.manifest.notes
    assert ckptflow.verify(saved("granitemoe"), result.folder, threads=1).passed


def test_experts_are_quantised_and_a_vision_tower_and_routers_are_not(tmp_path):
    model_type, settings, _ = rows()["qwen3_5_moe, multimodal"]
    source = save_tiny(tmp_path / "source", model_type, **settings)
    tensors = hf_tensors(source)
    for owner in {name.partition(".experts.")[0] for name in tensors if ".experts.0." in name}:  # as it is published
        gate, up, down = (
            torch.stack([tensors.pop(f"{owner}.experts.{expert}.{matrix}_proj.weight") for expert in range(5)])
            for matrix in ("gate", "up", "down")
        )
        tensors |= {f"{owner}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{owner}.experts.down_proj": down}
    save_file(tensors, source / "model.safetensors")
    result = convert(source, "hf", tmp_path / "fp8", dtype="fp8").folder
    scaled = [name for name in hf_tensors(result) if name.endswith("weight_scale")]
    assert sum(".experts." in name for name in scaled) == 4 * 5 * 3
    assert not [name for name in scaled if "visual" in name or name.endswith("gate.weight_scale")]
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
