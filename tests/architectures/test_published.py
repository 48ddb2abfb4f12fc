"""Checkpoints as they are published, which is often not as the installed transformers saves them."""

import json
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.architectures import rows
from support.ggml import tensor_digests
from support.models import edit_json, save_tiny, tiny_model
from support.published_configs import PUBLISHED
from support.routes import assert_same_bits, convert, hf_tensors, rewrite_gguf

from ckptflow.formats import FORMATS
from ckptflow.formats.hf.reading import architecture_of
from ckptflow.formats.stating import read_spec
from ckptflow.spec.settings import differences

ROWS = rows()


def spec_of(config):
    architecture, text = architecture_of(config)
    return read_spec("config.json", architecture.hf, text, architecture.start)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_no_obstacle_in_either_spelling(name):
    spec = spec_of(PUBLISHED[name])
    assert FORMATS["gguf"].obstacles(spec) == FORMATS["hf"].obstacles(spec) == []
    saved = json.loads(transformers.AutoConfig.for_model(**deepcopy(PUBLISHED[name])).to_json_string())
    assert set(differences(spec, spec_of(saved))) <= {"tied"}  # a wrapper's default, which a stored head overrules


def fused(tensors, row):
    return {name: value.clone() for name, value in tiny_model(row.model_type, **row.settings).state_dict().items()}


def fused_under_the_old_name(tensors, row):
    return {name.replace(".mlp.", ".block_sparse_moe."): value for name, value in fused(tensors, row).items()}


def transposed(tensors, row):
    """Whichever way round they were saved."""
    return {name: value.mT.contiguous() if ".experts." in name else value for name, value in tensors.items()}


def with_copies(old, new):
    def added(tensors, row):
        return tensors | {name.replace(old, new): value.clone() for name, value in tensors.items() if old in name}

    return added


PREDICTION = "multi-token-prediction"
LAYOUTS = {
    "qwen3_moe, fused": ("qwen3_moe", fused, None),
    "qwen3_5_moe, fused": ("qwen3_5_moe, multimodal", fused, "only the text model"),
    "deepseek_v3, fused": ("deepseek_v3", fused, None),
    "mixtral, fused": ("mixtral", fused, None),
    "mixtral, fused under block_sparse_moe": ("mixtral", fused_under_the_old_name, None),
    "qwen3_vl_moe, transposed": ("qwen3_vl_moe", transposed, "only the text model"),
    "deepseek_v3, prediction layer": ("deepseek_v3", with_copies("layers.2.", "layers.3."), PREDICTION),
    "glm4_moe, prediction layer": ("glm4_moe", with_copies("layers.2.", "layers.3."), PREDICTION),
    "qwen3_next, prediction layer": ("qwen3_next", with_copies("model.layers.2.", "mtp.layers.0."), PREDICTION),
    "qwen3_5, prediction layer": (
        "qwen3_5, multimodal",
        with_copies("model.language_model.norm", "mtp.norm"),
        PREDICTION,
    ),
    "gemma4, unused keys": ("gemma4", with_copies("layers.2.self_attn.k_", "layers.4.self_attn.k_"), None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_layout_gives_the_same_gguf(tmp_path, name):
    row_name, change, note = LAYOUTS[name]
    row = ROWS[row_name]
    source = save_tiny(tmp_path / "source", row.model_type, **row.settings)
    expected = tensor_digests(convert(source, "gguf", tmp_path / "usual", verify="none").folder / "model.gguf")
    saved = load_file(source / "model.safetensors")
    changed = change(saved, row)
    assert {name: value.shape for name, value in changed.items()} != {
        name: value.shape for name, value in saved.items()
    }
    save_file(changed, source / "model.safetensors")

    result = convert(source, "gguf", tmp_path / "other")
    assert tensor_digests(result.folder / "model.gguf") == expected
    assert not note or any(note in text for text in result.manifest.notes)
    if note:  # what GGUF leaves out, hf keeps
        assert_same_bits(hf_tensors(convert(source, "hf", tmp_path / "copy").folder), changed)


@pytest.mark.parametrize("name", ["phi3", "deepseek_v3"])
def test_published_code_that_transformers_has_taken_in_is_no_obstacle(tmp_path, name):
    source = save_tiny(tmp_path / "source", name, torch.bfloat16, **ROWS[name].settings)
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"})
    (source / "modeling_own.py").write_text("raise SystemExit('never run')")
    assert convert(source, "gguf", tmp_path / "out").verification.function


def test_prediction_blocks_in_a_gguf_are_named_as_left(tmp_path):
    """llama.cpp's converter appends them as further blocks."""
    settings = ROWS["glm4_moe"].settings
    source = save_tiny(tmp_path / "source", "glm4_moe", **settings | {"num_hidden_layers": 4})
    path = convert(source, "gguf", tmp_path / "there", verify="none").folder / "model.gguf"
    rewrite_gguf(path := path.rename(tmp_path / "other.gguf"), {"glm4moe.nextn_predict_layers": 1})
    back = convert(path, "hf", tmp_path / "back")
    assert any(PREDICTION in note for note in back.manifest.notes)
    kept = {name: value for name, value in hf_tensors(source).items() if ".layers.3." not in name}
    assert_same_bits(hf_tensors(back.folder), kept)
