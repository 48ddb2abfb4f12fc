"""gpt-oss as it is published, with its experts in MXFP4, reaches GGUF without loss."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import rows
from support.llama_cpp import llama_cpp_logits
from support.models import edit_json, save_tiny
from support.routes import convert
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The source, and the same model as transformers decodes it."""
    root, generator = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0)
    source, decoded = (save_tiny(root / name, "gpt_oss", torch.bfloat16, **rows()["gpt_oss"].settings) for name in "ab")
    packed, plain = (load_file(source / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, width, height = packed.pop(name).shape
        blocks = torch.randint(256, (experts, height, width // 32, 16), generator=generator, dtype=torch.uint8)
        blocks[:, 0] &= 0x99  # blocks whose largest level is small
        scales = torch.randint(119, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    save_file(packed, source / "model.safetensors")
    save_file(plain, decoded / "model.safetensors")
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    return source, decoded


@pytest.mark.parametrize("dtype", ["native", "q8_0"])
def test_the_experts_keep_every_value_and_llama_cpp_runs_them(folders, tmp_path, dtype):
    source, decoded = folders
    result = convert(source, "gguf", tmp_path / "out", dtype=dtype, verify="tensors")
    assert not any("rounds twice" in note for note in result.manifest.notes)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(result.folder / "model.gguf").tensors}
    experts = load_file(decoded / "model.safetensors")
    gate_up, down = (experts[f"model.layers.1.mlp.experts.{name}_proj"].mT.float() for name in ("gate_up", "down"))
    for name, expected in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
        tensor = stored[f"blk.1.ffn_{name}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        assert torch.equal(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)), expected)
    found, expected = llama_cpp_logits(result.folder, decoded)
    # llama.cpp rounds each activation to 8 bits, which can also send a token to another expert.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05
