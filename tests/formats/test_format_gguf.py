"""GGUF files, as the `gguf` package reads and quantises them."""

import pytest
import torch
from support.models import hf_logits, save_tiny
from support.routes import convert, index_of, rewrite_gguf, rope

from ckptflow import InputError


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
