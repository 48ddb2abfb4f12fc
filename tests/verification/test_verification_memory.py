"""Verification holds one layer, however many there are."""

import torch
from support.memory import peak_mib
from support.models import save_tiny

WIDE = {"hidden_size": 768, "intermediate_size": 4096, "dtype": torch.bfloat16}
LAYER_MIB = 4 * 3 * 768 * 4096 >> 20


def test_more_layers_take_no_more_memory(tmp_path):
    few, many = (
        peak_mib(
            save_tiny(tmp_path / f"{n}", num_hidden_layers=n, **WIDE), "litgpt", tmp_path / "out", "float16", "full"
        )
        for n in (4, 16)
    )
    assert many < LAYER_MIB + 700
    assert many < few + 2 * LAYER_MIB  # keeping the 12 more, even in 16 bits, would add six times LAYER_MIB
