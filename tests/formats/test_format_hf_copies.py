"""hf -> hf of whatever transformers loads: every tensor is kept, and the printed line loads the result."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.models import edit_json, hf_logits, save_tiny, tiny_model
from support.routes import PYTHIA, assert_same_bits, convert, hf_tensors, real_folder

from ckptflow import InputError

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
DEEPSEEK = SMALL | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
}


def loaded_by_usage(result):
    exec(result.usage, names := {"transformers": transformers})
    return names["model"]


def rewrite(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in hf_tensors(folder).items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def as_bfloat16(tensors):
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def test_pythias_masks_are_copied_as_they_are(roomy_path):
    source = real_folder(PYTHIA)
    result = convert(source, "hf", roomy_path / "out", dtype="bfloat16", verify="tensors")
    buffers = {name: t for name, t in hf_tensors(source).items() if name.endswith(("attention.bias", "_bias", "freq"))}
    assert not buffers["gpt_neox.layers.0.attention.masked_bias"].isfinite()
    assert_same_bits(hf_tensors(result.folder), as_bfloat16(hf_tensors(source)) | buffers)


def test_a_value_head_is_kept_in_hf_and_named_elsewhere(tmp_path):
    source = save_tiny(tmp_path / "source")
    tensors = rewrite(source, lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 96) / 3})
    result = convert(source, "hf", tmp_path / "out", dtype="bfloat16")
    assert_same_bits(hf_tensors(result.folder), as_bfloat16(tensors))
    with pytest.raises(InputError, match=r"v_head\.summary\.weight.*convert to hf"):
        convert(source, "gguf", tmp_path / "gguf")


@pytest.mark.parametrize(
    ("model_type", "tied", "named"), [("qwen3", False, "Qwen3ForCausalLM"), ("llama", True, "LlamaModel")]
)
def test_a_model_without_a_head_keeps_its_names_and_its_class(tmp_path, model_type, tied, named):
    tiny_model(model_type, tie_word_embeddings=tied).model.save_pretrained(source := tmp_path / "source")
    edit_json(source / "config.json", architectures=[named])
    result = convert(source, "hf", tmp_path / "out", dtype="bfloat16", max_shard_size="100KB")
    assert_same_bits(hf_tensors(result.folder), as_bfloat16(hf_tensors(source)))
    assert json.loads((result.folder / "config.json").read_text())["architectures"] == [named]
    assert type(loaded_by_usage(result)).__name__ == type(tiny_model(model_type).model).__name__


def test_a_causal_model_that_lost_its_head_is_refused(tmp_path):
    source = save_tiny(tmp_path / "source")
    rewrite(source, lambda tensors: {name: tensor for name, tensor in tensors.items() if "lm_head" not in name})
    with pytest.raises(InputError, match=r"missing: lm_head\.weight"):
        convert(source, "hf", tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "loader", "settings"),
    [
        ("opt", "AutoModelForCausalLM", SMALL | {"ffn_dim": 48}),
        ("t5", "AutoModelForSeq2SeqLM", T5),
        ("bert", "AutoModelForSequenceClassification", SMALL),
        ("gpt2", "AutoModelForCausalLM", {"n_embd": 32, "n_layer": 1, "n_head": 4}),
    ],
)
def test_the_printed_line_loads_the_sources_class(tmp_path, model_type, loader, settings):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=99, **settings)
    (model := getattr(transformers, loader).from_config(config)).save_pretrained(tmp_path / "source")
    assert type(loaded_by_usage(convert(tmp_path / "source", "hf", tmp_path / "out"))) is type(model)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("model_type", "loader", "settings"),
    [("deepseek_v3", "AutoModelForCausalLM", DEEPSEEK), ("t5", "AutoModelForSeq2SeqLM", T5)],
)
def test_a_cast_rounds_only_what_transformers_rounds(tmp_path, model_type, loader, settings, dtype):
    config, loader = (
        transformers.AutoConfig.for_model(model_type, vocab_size=99, **settings),
        getattr(transformers, loader),
    )
    model = loader.from_config(config)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.1)
    model.save_pretrained(source := tmp_path / "source")
    result = convert(source, "hf", tmp_path / "out", dtype=dtype).folder
    expected = loader.from_pretrained(source, dtype=getattr(torch, dtype)).state_dict()
    assert_same_bits(loader.from_pretrained(result).state_dict(), expected)
    assert getattr(torch, dtype) in {tensor.dtype for tensor in hf_tensors(result).values()}


def test_a_multimodal_model_is_whole_in_hf_and_its_text_tower_elsewhere(tmp_path):
    settings = {
        "query_pre_attn_scalar": 16,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    text = tiny_model("gemma3_text", **settings)
    vision = SMALL | {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    source = save_tiny(tmp_path / "source", "gemma3_text", **settings)
    logits = hf_logits(source)
    model.save_pretrained(source)

    copy, there = (convert(source, to, tmp_path / to) for to in ("hf", "gguf"))
    assert_same_bits(hf_tensors(copy.folder), hf_tensors(source))
    assert type(loaded_by_usage(copy)) is type(model)
    assert any("vision" in note for note in there.manifest.notes) and not copy.manifest.notes
    torch.testing.assert_close(hf_logits(convert(there.folder, "hf", tmp_path / "back").folder), logits)
