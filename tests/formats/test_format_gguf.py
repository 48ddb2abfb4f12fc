"""GGUF files, as the `gguf` package reads and quantises them."""

import gguf
import numpy as np
import pytest
import torch
from support.models import hf_logits, save_tiny
from support.routes import convert, hf_tensors, index_of, rewrite_gguf, rope

from ckptflow import InputError

QUANTISED = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}


def gguf_tensors(folder):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


@pytest.mark.parametrize("dtype", QUANTISED)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_blocks_equal_the_gguf_packages(tmp_path, model_type, dtype):
    source = save_tiny(tmp_path / "source", model_type, torch.bfloat16)
    plain, found = (gguf_tensors(convert(source, "gguf", tmp_path / to, dtype=to).folder) for to in ("float32", dtype))
    assert found.keys() == plain.keys()
    for name, tensor in plain.items():
        is_kept = tensor.data.ndim == 1 or name == "position_embd.weight"
        assert np.array_equal(
            found[name].data, tensor.data if is_kept else gguf.quantize(tensor.data, QUANTISED[dtype])
        )


@pytest.mark.parametrize("dtype", QUANTISED)
def test_blocks_are_read_by_dequantising_and_odd_rows_stay_float16(tmp_path, dtype):
    source = save_tiny(tmp_path / "source", intermediate_size=150)
    there = convert(source, "gguf", tmp_path / "there", dtype=dtype)
    assert any("2 tensors are float16" in note for note in there.manifest.notes)
    back, kind = hf_tensors(convert(there.folder, "hf", tmp_path / "back").folder), QUANTISED[dtype]
    for name, tensor in hf_tensors(source).items():
        if "down_proj" in name:
            tensor = tensor.half()
        elif tensor.ndim == 2:
            tensor = torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))
        assert torch.equal(back[name], tensor), name


@pytest.mark.parametrize(
    "scaling",
    [
        {"factor": 2.7},
        {"original_max_position_embeddings": 100},
        {"original_max_position_embeddings": 64, "high_freq_factor": 2.0},
    ],
)
def test_an_unusual_llama3_scaling_is_read_back_rightly_or_refused(tmp_path, scaling):
    source = save_tiny(tmp_path / "source", **rope("llama3", **scaling))
    there = convert(source, "gguf", tmp_path / "there").folder
    if "factor" in scaling:
        torch.testing.assert_close(hf_logits(convert(there, "hf", tmp_path / "back").folder), hf_logits(source))
    else:
        with pytest.raises(InputError, match=r"rope_freqs\.weight is not a llama3 RoPE scaling"):
            index_of(there)


@pytest.mark.parametrize(
    ("key", "value"), [("attention.scale", 0.5), ("attention.causal", False), ("rope.dimension_count", 8)]
)
def test_a_key_that_changes_the_function_is_refused(tmp_path, key, value):
    folder = convert(save_tiny(tmp_path / "source"), "gguf", tmp_path / "gguf", verify="none").folder
    rewrite_gguf(folder / "model.gguf", {f"llama.{key}": value})
    with pytest.raises(InputError, match=key):
        index_of(folder)
