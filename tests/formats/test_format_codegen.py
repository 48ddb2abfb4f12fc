"""CodeGen's packed Q, V and K, against a packing written out here."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.models import edit_json, hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors

from ckptflow import InputError

BUNDLED = {"auto_map": {"AutoModelForCausalLM": "modeling_codegen.CodeGenForCausalLM"}}


def packed(gptj, parts):
    tensors = dict(gptj)
    for prefix in [name.removesuffix("q_proj.weight") for name in gptj if name.endswith("q_proj.weight")]:
        query, value, key = (tensors.pop(f"{prefix}{kind}_proj.weight").chunk(parts) for kind in "qvk")
        tensors[f"{prefix}qkv_proj.weight"] = torch.cat(
            [rows for part in zip(query, value, key, strict=True) for rows in part]
        )
    return tensors


def save_codegen(folder, parts, config, code=None):
    """Returns the tensors and logits of the GPT-J that it was packed from."""
    save_tiny(folder, "gptj")
    tensors, logits = hf_tensors(folder), hf_logits(folder)
    save_file(packed(tensors, parts), folder / "packed", {"format": "pt"})
    (folder / "packed").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", model_type="codegen", architectures=["CodeGenForCausalLM"], **config)
    if code:
        (folder / "modeling_codegen.py").write_text(f"raise SystemExit('never run')\ndef forward():\n    {code}\n")
    return tensors, logits


def test_gptj_gives_codegens_logits_and_the_way_back_its_bits(tmp_path):
    source = save_tiny(tmp_path / "source", "codegen")
    there = convert(source, "gptj", tmp_path / "gptj").folder
    assert json.loads((there / "config.json").read_text())["model_type"] == "gptj"
    torch.testing.assert_close(hf_logits(there), hf_logits(source), atol=1e-4, rtol=0)
    assert (there / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert_same_bits(hf_tensors(convert(there, "codegen", tmp_path / "back").folder), hf_tensors(source))


@pytest.mark.parametrize(
    ("parts", "config", "code", "overrides"),
    [
        (4, {}, None, {}),
        (8, {"head_dim": 128}, None, {}),
        (8, {"head_dim": 256}, None, {}),
        (8, BUNDLED, "mp_num = 8  # TPU cores", {}),
        (4, BUNDLED | {"head_dim": 128}, "mp_num = 4", {}),
        (8, {}, None, {"qkv_parts": 8}),
        (2, BUNDLED, "mp_num = cores()", {"qkv_parts": 2}),
    ],
)
def test_the_number_of_parts_is_found(tmp_path, parts, config, code, overrides):
    tensors, logits = save_codegen(source := tmp_path / "source", parts, config, code)
    gptj, codegen = (convert(source, to, tmp_path / to, overrides=overrides).folder for to in ("gptj", "codegen"))
    assert_same_bits(hf_tensors(gptj), tensors)
    torch.testing.assert_close(hf_logits(codegen), logits, atol=1e-4, rtol=0)
    assert_same_bits(hf_tensors(convert(codegen, "gptj", tmp_path / "again").folder), tensors)


def test_bundled_code_that_the_config_does_not_name_is_ambiguous(tmp_path):
    tensors, _ = save_codegen(source := tmp_path / "source", 8, {}, "mp_num = 8")
    with pytest.raises(InputError, match=r"modeling_codegen\.py: .*--set qkv_parts=N"):
        convert(source, "gptj", tmp_path / "out")
    assert_same_bits(hf_tensors(convert(source, "gptj", tmp_path / "out", overrides={"qkv_parts": 8}).folder), tensors)


@pytest.mark.parametrize(("code", "overrides"), [("mp_num = cores()", {}), ("mp_num = 8", {"qkv_parts": 3})])
def test_an_unknown_or_impossible_number_of_parts_is_refused(tmp_path, code, overrides):
    save_codegen(tmp_path / "source", 8, BUNDLED, code)
    with pytest.raises(InputError, match="qkv_parts"):
        convert(tmp_path / "source", "gptj", tmp_path / "out", overrides=overrides)
