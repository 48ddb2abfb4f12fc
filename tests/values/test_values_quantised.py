"""A quantised source gives the values that its own library decodes."""

import hashlib
import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import edit_json, load_hf
from support.tokenizers import write_byte_bpe
from support.training import FIXTURES, assert_same_logits, copy_of, save_adapter, save_base

import ckptflow
from ckptflow.errors import InputError

NAMES = sorted(path.name for path in (FIXTURES / "quantised").iterdir())


def digest(tensor):
    return hashlib.sha256((tensor.float() + 0).numpy().tobytes()).hexdigest()[:16]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def dequantised(source, out):
    ckptflow.convert(source, "hf", out, dtype="float32")
    assert not {"quantization_config", "quantization"} & config_of(out).keys()
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize("name", NAMES)
def test_values_are_the_librarys(tmp_path, name):
    source = FIXTURES / "quantised" / name
    found, expected = dequantised(source, tmp_path), json.loads((source / "expected.json").read_text())
    assert {
        key: [dtype, digest(found[key].to(getattr(torch, dtype)))] for key, (dtype, _) in expected.items()
    } == expected
    load_hf(tmp_path)
    if name.startswith("mlx"):
        assert_same_logits(tmp_path, torch.from_numpy(np.load(source / "logits.npy")))


@pytest.mark.parametrize("name", ["gptq", "bitsandbytes-nf4-nested", "compressed-tensors-fp8-block"])
def test_native_keeps_the_weights_as_they_are(tmp_path, name):
    ckptflow.convert(source := FIXTURES / "quantised" / name, "hf", tmp_path)

    def entries(folder):
        tensors = load_file(folder / "model.safetensors").items()
        return {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for key, t in tensors}

    assert entries(tmp_path) == entries(source)
    assert config_of(tmp_path)["quantization_config"] == config_of(source)["quantization_config"]


def as_transformers_dequantises(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()


@pytest.mark.parametrize("block", [[8, 4], None])
def test_fp8_by_tile_and_by_tensor(tmp_path, block):
    source = save_base(tmp_path / "source", "mixtral")
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        grid = [size // tile for size, tile in zip(tensors[name].shape, block, strict=True)] if block else []
        tensors[name] = (tensors[name] * 300).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (0.5 + torch.rand(grid, generator=generator)) / 300
    save_file(tensors, source / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(source / "config.json", quantization_config=settings)
    dequantised(source, tmp_path / "out")
    expected = as_transformers_dequantises(source, dtype=torch.float32)
    torch.testing.assert_close(load_hf(tmp_path / "out").state_dict(), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """With its experts in MXFP4, as it is published."""
    source = save_base(
        tmp_path_factory.mktemp("mxfp4"),
        "gpt_oss",
        torch.bfloat16,
        vocab_size=301,
        hidden_size=64,
        intermediate_size=96,
    )
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, width, height = tensors.pop(name).shape
        grid = (experts, height, width // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_blocks"][:, 0] &= 0x99  # blocks whose largest level is small
        tensors[f"{name}_scales"] = torch.randint(119, 124, grid, generator=generator, dtype=torch.uint8)
    save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    write_byte_bpe(source, 301)
    return source, as_transformers_dequantises(source, quantization_config=transformers.Mxfp4Config(dequantize=True))


def test_mxfp4(gpt_oss, tmp_path):
    source, expected = gpt_oss
    torch.testing.assert_close(dequantised(source, tmp_path), expected, rtol=0, atol=0, check_dtype=False)


def test_mxfp4_reaches_gguf_without_loss(gpt_oss, tmp_path):
    source, expected = gpt_oss
    ckptflow.convert(source, "gguf", tmp_path)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    gate_up, down = (expected[f"model.layers.1.mlp.experts.{name}_proj"].float().mT for name in ("gate_up", "down"))
    for name, values in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
        tensor = tensors[f"blk.1.ffn_{name}_exps.weight"]
        assert tensor.tensor_type == gguf.GGMLQuantizationType.MXFP4
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), values)


def test_a_lora_on_an_nf4_base(tmp_path):
    base = FIXTURES / "quantised/bitsandbytes-nf4-nested"
    dequantised(base, tmp_path / "plain")  # which `test_values_are_the_librarys` holds to bitsandbytes
    expected = save_adapter(tmp_path / "plain", tmp_path / "adapter")
    ckptflow.convert(tmp_path / "adapter", "hf", tmp_path / "out", base=base, dtype="float32")
    assert_same_logits(tmp_path / "out", expected)


def test_the_zero_biases_that_autogptq_added_are_dropped(tmp_path):
    source = copy_of("quantised/gptq", tmp_path)
    tensors = load_file(source / "model.safetensors")
    biases = {k.replace("scales", "bias"): torch.zeros_like(t[0]) for k, t in tensors.items() if k.endswith("scales")}
    save_file(tensors | biases, source / "model.safetensors")
    assert not dequantised(source, tmp_path / "out").keys() & biases.keys()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "quantised with hqq"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the marlin format"),
        ("awq", {"version": "gemv"}, "AWQ in the gemv format"),
        ("awq", {"quant_method": "gptq"}, "is no gptq layout"),
        ("bitsandbytes-nf4", {"load_in_8bit": True}, "LLM.int8"),
        ("compressed-tensors-int4", {"transform_config": {"config_groups": {}}}, "transforms"),
        (
            "compressed-tensors-int4",
            {"config_groups": {"a": {"weights": {}, "format": "nvfp4-pack-quantized"}}},
            "nvfp4",
        ),
        (
            "compressed-tensors-fp8-block",
            {"quant_method": "fp8", "weight_block_size": [16, 16]},
            "fit no single tiling",
        ),
        ("mlx-4bit", {"mode": "nvfp4"}, "MLX's nvfp4 mode"),
    ],
)
def test_other_schemes_are_refused_by_their_true_name(tmp_path, name, fields, message):
    source = copy_of(f"quantised/{name}", tmp_path)
    keys = {"quantization", "quantization_config"} & (config := config_of(source)).keys()
    edit_json(source / "config.json", **{key: config[key] | fields for key in keys})
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        ckptflow.inspect(source)


def test_quantised_tensors_that_the_config_does_not_mention(tmp_path):
    edit_json((source := copy_of("quantised/awq", tmp_path)) / "config.json", remove=["quantization_config"])
    with pytest.raises(InputError, match="already quantised by GPTQ or AWQ"):
        ckptflow.inspect(source)
