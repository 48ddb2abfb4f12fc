"""Settings that llama.cpp would load and then run wrongly, and its own mixes of types."""

import pytest
import torch
from safetensors.torch import save_file
from support.architectures import GGML_GELU, one_row_for_each_graph, rows
from support.ggml import llama_quantize, tensor_digests
from support.llama_cpp import llama_cpp_logits
from support.models import hf_logits, save_tiny
from support.routes import convert, hf_tensors

from ckptflow.errors import RefusalError

ROWS = rows()
SILENT = [
    ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
    ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
    ("smollm3", {"no_rope_layer_interval": 3}, "no_rope_layer"),
    ("phi3", {"sliding_window": 9}, "sliding_window"),
    ("gemma2", {"query_pre_attn_scalar": 23}, "query_pre_attn_scalar"),
    ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
    ("gemma3", {"sliding_window_pattern": 6}, "layer_types has no full_attention"),
    ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
    ("gpt_oss", {"swiglu_limit": 2.0}, "swiglu_limit"),
    ("qwen3_5", {"linear_value_head_dim": 28}, "linear_value_head_dim"),
    ("deepseek_v3", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
    ("deepseek_v3", {"num_hidden_layers": 27, "first_k_dense_replace": 26}, "q_lora_rank"),
    (
        "deepseek_v3",
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "mscale_all_dim": 0.7}},
        "mscale_all_dim",
    ),
    ("qwen3_5", {"num_hidden_layers": 2}, "layer_types has no full_attention"),
    ("llama4", {"num_hidden_layers": 3}, "num_hidden_layers"),
    ("llama4", {"use_qk_norm": False}, "use_qk_norm"),
    ("llama4", {"attention_chunk_size": 9}, "attention_chunk_size"),
    ("llama4", {"floor_scale": 9}, "floor_scale"),
]


def saved(folder, name, change):
    return save_tiny(folder / "source", ROWS[name].model_type, **ROWS[name].settings | change)


def assert_agrees(result, source, error):
    found, expected = llama_cpp_logits(result.folder, source)
    assert (found - expected).abs().max() <= error * expected.abs().max()


@pytest.mark.parametrize(("name", "change", "field"), SILENT, ids=[f"{name}, {field}" for name, _, field in SILENT])
def test_a_setting_that_llama_cpp_fixes_is_refused_by_name(tmp_path, name, change, field):
    with pytest.raises(RefusalError, match=f"gguf cannot hold this model: [^;]*{field}.*Formats that can: .*hf"):
        convert(saved(tmp_path, name, change), "gguf", tmp_path / "out")


# llama.cpp takes these depths for the 27B models, and scales by width / heads, which is 6 here.
@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2", 46, 6), ("gemma2", 46, 24), ("gemma3", 62, 24)])
def test_gemma_at_the_depth_of_the_27b(tmp_path, name, layers, scalar):
    sizes = {"hidden_size": 36, "intermediate_size": 20, "head_dim": 24}
    source = saved(tmp_path, name, sizes | {"num_hidden_layers": layers, "query_pre_attn_scalar": scalar})
    # So many layers would magnify the error of ggml's GELU past any bound, so the MLPs are silenced.
    tensors = {name: value * ("up_proj" not in name) for name, value in hf_tensors(source).items()}
    save_file(tensors, source / "model.safetensors")
    assert_agrees(convert(source, "gguf", tmp_path / "out", verify="none"), source, GGML_GELU)


def test_longrope_says_how_to_get_the_short_factors(tmp_path):
    source = saved(
        tmp_path, "phi3, longrope", {"original_max_position_embeddings": 512, "max_position_embeddings": 2048}
    )
    result = convert(source, "gguf", tmp_path / "out")
    assert any("longrope" in note and "-c 512" in note for note in result.manifest.notes)
    assert_agrees(result, source, ROWS["phi3"].error)


def test_gpt_oss_keeps_the_ramp_that_llama_cpp_rounds(tmp_path):
    source = saved(tmp_path, "gpt_oss", {"rope_parameters": None, "max_position_embeddings": 131072})
    there = convert(source, "gguf", tmp_path / "there")
    assert any("truncate" in note for note in there.manifest.notes)
    assert hf_logits(convert(there.folder, "hf", tmp_path / "back").folder).allclose(hf_logits(source), atol=1e-5)


# Rows of whole blocks. The second set is for the models that have those keys.
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
_WIDE_IF_SET = {
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"), 256),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "block_multiple_of"), 256),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "qk_rope_head_dim", "v_head_dim"), 64),
    **dict.fromkeys(("qk_nope_head_dim", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("linear_num_value_heads", "num_key_value_heads"), 4),
    "global_head_dim": 128,
    "query_pre_attn_scalar": 64,
    "num_local_experts": 8,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in one_row_for_each_graph() if name != "gpt2"])
def test_the_mixes_are_llama_quantizes_and_narrow_types_run(tmp_path, name):
    sizes = _WIDE | {key: size for key, size in _WIDE_IF_SET.items() if ROWS[name].settings.get(key)}
    source = saved(tmp_path, name, sizes | {"dtype": torch.bfloat16})
    native, *mixes = convert(source, "gguf", tmp_path / "out", dtype=["native", "q4_k_m", "q3_k_m"], verify="none")
    for result in mixes:
        expected = llama_quantize(native.folder / "model.gguf", tmp_path / "expected.gguf", result.folder.name)
        assert tensor_digests(result.folder / "model.gguf") == tensor_digests(expected)
    # Random weights magnify rounding, and tip tokens to other experts. Unrelated logits would be 1.4 apart.
    for result, share in ((native, 0.5), (mixes[0], 1.0)):
        found, expected = llama_cpp_logits(result.folder, source)
        assert (found - expected).norm() < share * expected.norm()
