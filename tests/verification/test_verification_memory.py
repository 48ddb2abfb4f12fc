"""Verification holds a few blocks of rows, however many layers, experts and tokens there are."""

from itertools import product
from math import prod

import pytest
import torch
import transformers
from safetensors.torch import save_file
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


def generated(folder, config, shapes):
    """Every tensor has the same few values, so that making them costs little."""
    config.save_pretrained(folder)
    noise = 0.02 * torch.randn(max(map(prod, shapes.values()))).bfloat16()
    save_file(
        {name: noise[: prod(shape)].view(shape).clone() for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    return folder


def shapes_of(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {name: parameter.shape for name, parameter in model.named_parameters()}


@pytest.mark.slow
def test_thousands_of_experts_take_no_more_memory(tmp_path):
    config = transformers.OlmoeConfig(
        vocab_size=301, eos_token_id=2, hidden_size=256, intermediate_size=256, num_hidden_layers=8, num_experts=250
    )
    shapes = {name: shape for name, shape in shapes_of(config).items() if ".experts." not in name}
    experts = product(range(8), range(250), ("gate", "up", "down"))
    shapes |= {"model.layers.{}.mlp.experts.{}.{}_proj.weight".format(*each): (256, 256) for each in experts}
    source = generated(tmp_path / "source", config, shapes)  # 6,000 tensors and 750 MiB
    assert peak_mib(source, "hf", tmp_path / "out", "float16", "full") < 700


@pytest.mark.slow
def test_a_large_vocabulary_stays_within_the_bound(tmp_path):
    config = transformers.Gemma3TextConfig(
        vocab_size=262144, hidden_size=640, intermediate_size=256, num_hidden_layers=1, final_logit_softcapping=30.0
    )
    source = generated(tmp_path / "source", config, shapes_of(config))  # its embedding is 640 MiB in float32
    assert peak_mib(source, "hf", tmp_path / "out", "float16", "full") < 700
