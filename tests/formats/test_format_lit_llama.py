"""What lit-llama cannot state but can express: grouped heads, a tied head, a narrow MLP, another eps."""

import math

import pytest
import torch
from support.models import GOLDEN, SMOLLM2, hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors, index_of, paired
from torch.nn.functional import pad

from ckptflow import InputError, RefusalError
from ckptflow.formats.lit_llama import obstacles
from ckptflow.spec.settings import changed

HEADS, KV_HEADS, VOCAB, MLP = 6, 2, 320, 256  # the tiny model's, as lit-llama pads them


def by_hand(hf, scale, dtype):
    def with_means(matrix):
        return torch.cat([matrix, matrix.double().mean(0).float().expand(VOCAB - len(matrix), -1)])

    def padded(matrix, rows):
        return pad(matrix, (0, 0, 0, rows - len(matrix)))

    def repeated(matrix):
        return matrix.unflatten(0, (KV_HEADS, -1)).repeat_interleave(HEADS // KV_HEADS, dim=0).flatten(0, 1)

    hf = {name.removeprefix("model.").removesuffix(".weight"): tensor.float() for name, tensor in hf.items()}
    embedding = hf["embed_tokens"] * scale
    tensors = {
        "transformer.wte.weight": padded(embedding, VOCAB) if "lm_head" in hf else with_means(embedding),
        "transformer.ln_f.scale": hf["norm"],
        "lm_head.weight": with_means(hf.get("lm_head", hf["embed_tokens"])),
    }
    for n in range(2):
        query, key, value, out = (hf[f"layers.{n}.self_attn.{kind}_proj"] for kind in "qkvo")
        layer = {
            "rms_1.scale": hf[f"layers.{n}.input_layernorm"],
            "rms_2.scale": hf[f"layers.{n}.post_attention_layernorm"],
            "attn.c_attn.weight": torch.cat([paired(query, HEADS), paired(repeated(key), HEADS), repeated(value)]),
            "attn.c_proj.weight": out * scale,
            "mlp.c_fc1.weight": padded(hf[f"layers.{n}.mlp.gate_proj"], MLP),
            "mlp.c_fc2.weight": padded(hf[f"layers.{n}.mlp.up_proj"], MLP),
            "mlp.c_proj.weight": padded(hf[f"layers.{n}.mlp.down_proj"].T * scale, MLP).T,
        }
        tensors |= {f"transformer.h.{n}.{name}": tensor for name, tensor in layer.items()}
    return {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("eps", "dtype", "scale", "amounts_to"),
    [
        (1e-5, "float32", 1, None),
        (1e-5, "bfloat16", 1, None),
        (1e-6, "float32", math.sqrt(10), None),
        (1e-6, "float16", 4, 6.25e-7),
        (1e-6, "bfloat16", 4, 6.25e-7),
        (4e-5, "bfloat16", 0.5, None),
        (1.5e-5, "bfloat16", 1, 1e-5),
    ],
)
def test_tensors_are_repeated_padded_and_scaled(tmp_path, tied, eps, dtype, scale, amounts_to):
    source = save_tiny(tmp_path / "source", dtype=torch.float16, rms_norm_eps=eps, tie_word_embeddings=tied)
    result = convert(source, "lit-llama", tmp_path / "out", dtype=dtype)
    found = torch.load(result.folder / "lit-llama.pth", weights_only=True, mmap=True)
    assert_same_bits(found, by_hand(hf_tensors(source), scale, dtype))
    function = result.verification.function
    assert function.eps == pytest.approx(amounts_to)
    assert bool(function.eps_error) == bool(amounts_to)
    assert any("19 rows" in note for note in result.manifest.notes)


def test_folding_eps_keeps_transformers_logits_where_ignoring_it_would_not(tmp_path):
    source, ignored = (save_tiny(tmp_path / str(eps), rms_norm_eps=eps) for eps in (1e-6, 1e-5))
    there = convert(source, "lit-llama", tmp_path / "there").folder
    back = convert(there, "hf", tmp_path / "back", overrides={"heads": HEADS}).folder
    assert (hf_logits(back)[:, :301] - hf_logits(source)).abs().max() < 2e-5
    assert (hf_logits(ignored) - hf_logits(source)).abs().max() > 1e-3


def test_smollm2_is_refused_for_its_rope_base(tmp_path):
    with pytest.raises(RefusalError, match=r"rope_theta is 100000.*Formats that can: gguf, hf, litgpt, meta"):
        convert(f"hf://{SMOLLM2}", "lit-llama", tmp_path / "out")


def test_at_one_of_its_own_widths_the_heads_must_be_its_own():
    def with_heads(heads):
        sizes = {"attention.heads": heads, "attention.head_dim": (size := 4096 // heads), "attention.scale": size**-0.5}
        return changed(index_of(GOLDEN / "llama/hf").model.spec, sizes | {"width": 4096, "rope.dim": size})

    assert obstacles(with_heads(16)) == ["num_attention_heads is 16, but the format fixes it at 32"]
    assert obstacles(with_heads(32)) == []


def test_the_heads_are_never_guessed(tmp_path):
    with pytest.raises(InputError, match="--set heads=N"):
        convert(GOLDEN / "llama/lit-llama.pth", "hf", tmp_path / "out")
