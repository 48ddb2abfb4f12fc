"""`config.json` in its many spellings, with transformers as the judge of what each means."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import edit_json, hf_logits, save_tiny
from support.routes import LLAMA3_ROPE, assert_same_bits, convert, hf_tensors, index_of

from ckptflow import RefusalError

LINEAR = {"rope_type": "linear", "factor": 4.0}
ANOTHER_FORMAT = {"gpt2": "gguf", "gptj": "codegen", "codegen": "gptj"}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(tmp_path, model_type, fields, remove=()):
    source = save_tiny(tmp_path / "source", model_type)
    edit_json(source / "config.json", remove, **fields)
    return source


def assert_survives(tmp_path, source, via):
    """Another format carries nothing of the config but what we understood."""
    back = convert(convert(source, via, tmp_path / "there").folder, "hf", tmp_path / "back").folder
    for result in (back, convert(source, "hf", tmp_path / "direct").folder):
        torch.testing.assert_close(hf_logits(result), hf_logits(source), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("fields", "theta", "scaling"),
    [
        ({}, 1e4, None),
        ({"rope_theta": 500000}, 5e5, None),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, 5e5, None),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_theta": 300.0}, 5e5, None),
        ({"rope_parameters": LINEAR, "rope_theta": 300.0}, 300, LINEAR),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 300.0}, 300, LINEAR),
        ({"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, 1e4, LINEAR),
        ({"rope_scaling": LLAMA3_ROPE, "rope_theta": 5e5}, 5e5, LLAMA3_ROPE),
        ({"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}, "rope_scaling": None}, 5e5, LLAMA3_ROPE),
        (
            {"rope_scaling": {"type": "yarn", "factor": 4.0}},
            1e4,
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200},
        ),
    ],
)
def test_either_spelling_of_rope_is_read_and_the_one_that_both_versions_read_is_written(
    tmp_path, fields, theta, scaling
):
    assert_survives(tmp_path, edited(tmp_path, "llama", fields, remove=["rope_parameters"]), "gguf")
    for config in (config_of(tmp_path / "back"), config_of(tmp_path / "direct")):
        assert (config["rope_theta"], config["rope_scaling"]) == (theta, scaling)
        assert "rope_parameters" not in config


@pytest.mark.parametrize(
    ("stated", "native"),
    [
        ({}, "bfloat16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"dtype": "bfloat16", "torch_dtype": "half"}, "bfloat16"),
    ],
)
@pytest.mark.parametrize("dtype", ["native", "float32"])
def test_a_result_loads_in_the_dtype_asked_for_or_as_the_source_did(tmp_path, stated, native, dtype):
    source = save_tiny(tmp_path / "source", dtype=torch.bfloat16)
    edit_json(source / "config.json", ["dtype"], **stated)
    tensors = {name: tensor.clone() for name, tensor in hf_tensors(source).items()}
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    result = convert(source, "hf", tmp_path / "out", dtype=dtype).folder
    expected = native if dtype == "native" else dtype
    assert config_of(result)["dtype"] == config_of(result)["torch_dtype"] == expected
    assert transformers.AutoModelForCausalLM.from_pretrained(result).dtype == getattr(torch, expected)
    assert_same_bits(hf_tensors(result), {k: t if dtype == "native" else t.float() for k, t in tensors.items()})


def test_trainers_use_cache_is_not_carried(tmp_path):
    result = convert(edited(tmp_path, "llama", {"use_cache": False}), "hf", tmp_path / "out").folder
    assert transformers.AutoConfig.from_pretrained(result).use_cache


def test_a_config_left_to_its_defaults_converts(tmp_path):
    source = save_tiny(tmp_path / "source", num_key_value_heads=6)
    sizes = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    edit_json(source / "config.json", remove=config_of(source).keys() - sizes)
    assert_survives(tmp_path, source, "litgpt")


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}),
        ("llama", {"pretraining_tp": 2, "max_sequence_length": 2048, "pad_token_id": -1, "unsloth_fixed": True}),
        ("llama", {"_flash_attn_2_enabled": True, "attention_dropout": 0.1, "sliding_window": None, "bias": False}),
        ("llama", {"max_window_layers": 21, "use_sliding_window": False, "sliding_window": 32768}),
        ("llama", {"hidden_act": "swish", "partial_rotary_factor": 1.0, "output_attentions": False}),
        ("llama", {"n_positions": 2048, "norm_epsilon": 1e-6, "fuse_attention_qkv": True, "rope_interleaved": True}),
        ("llama", {"partial_rotary_factor": 0.5, "final_logit_softcapping": 30.0, "output_multiplier": 0.5}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("gptj", {"rotary": False}),
        ("mistral", {"attention_bias": False, "sliding_window": 4096}),
        ("qwen2", {"use_mrope": False, "use_sliding_window": False, "sliding_window": 9, "max_window_layers": 0}),
        ("gpt2", {"n_special": 0, "output_past": True, "reorder_and_upcast_attn": True, "summary_activation": "tanh"}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh", "task_specific_params": {"text-generation": {}}}),
        ("gptj", {"rotary": True, "gradient_checkpointing": False, "scale_attn_weights": True}),
        ("codegen", {"n_ctx": 2048, "summary_use_proj": True, "scale_attn_weights": True}),
    ],
)
def test_fields_that_the_class_never_reads_are_not_refused(tmp_path, model_type, fields):
    assert_survives(tmp_path, edited(tmp_path, model_type, fields), ANOTHER_FORMAT.get(model_type, "gguf"))


def test_mistral_windows_every_layer_whatever_qwens_field_says(tmp_path):
    assert_survives(tmp_path, edited(tmp_path, "mistral", {"sliding_window": 9, "max_window_layers": 1}), "litgpt")


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "proportional", "factor": 2.0}),
        ("llama", "is_causal", False),
        ("llama", "auto_map", {"AutoModelForCausalLM": "modeling_own.Model"}),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen2", "layer_types", ["full_attention", "chunked_attention"]),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "pruned_heads", {"0": [1]}),
    ],
)
def test_a_field_that_we_do_not_handle_is_refused_or_carried_but_never_dropped(tmp_path, model_type, field, value):
    source = edited(tmp_path, model_type, {field: value})
    with pytest.raises(RefusalError, match=f"{field}.*Formats that can: hf$"):
        convert(source, ANOTHER_FORMAT.get(model_type, "gguf"), tmp_path / "refused")
    result = convert(source, "hf", tmp_path / "out")
    assert config_of(result.folder)[field] == value


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_stored_head_beats_the_configs_tie(tmp_path, is_copy):
    source = save_tiny(tmp_path / "source", tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in hf_tensors(source).items()}
    head = tensors["model.embed_tokens.weight"] * (1 if is_copy else 2)
    save_file(tensors | {"lm_head.weight": head}, source / "model.safetensors", {"format": "pt"})
    assert index_of(source).model.spec.tied == is_copy
    assert_survives(tmp_path, source, "gguf")


@pytest.mark.parametrize("limit", [50_000, 300_000])
def test_shards_keep_to_their_size_and_join_again(tmp_path, limit):
    source = save_tiny(tmp_path / "source")
    result = convert(source, "hf", tmp_path / "sharded", max_shard_size=f"{limit // 1000}KB").folder
    shards = {path.name: load_file(path) for path in result.glob("model-*-of-*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert all(size <= limit or len(shard) == 1 for size, shard in zip(sizes, shards.values(), strict=True))
    assert json.loads((result / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    assert torch.equal(hf_logits(result), hf_logits(source))
    joined = convert(result, "hf", tmp_path / "joined").folder
    assert_same_bits(load_file(joined / "model.safetensors"), hf_tensors(source))


def test_another_architecture_is_cast_with_its_names_and_integers_untouched(tmp_path):
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes))
    model.config.save_pretrained(source := tmp_path / "source")
    exact = {"steps": torch.tensor([2**40 + 1]), "mask": torch.tensor([True, False])}
    torch.save(model.state_dict() | exact, source / "pytorch_model.bin")
    result = convert(source, "hf", tmp_path / "out", dtype="float16")
    assert_same_bits(hf_tensors(result.folder), model.half().state_dict() | exact)
    assert "storage check only" in result.verification.verdict
