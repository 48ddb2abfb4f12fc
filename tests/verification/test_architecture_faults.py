"""Faults in experts, scales, soft caps, norms and windows, which a plain LLaMA cannot have."""

import re
from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace
from support.architectures import rows
from support.faults import Run, config, logits, mapping
from support.models import load_hf, save_tiny
from support.routes import convert, index_of

from ckptflow.plan.view import transpose
from ckptflow.records.settings import Target
from ckptflow.verification.sample import default_sample

GRANITE_MOE, GEMMA3 = rows()["granitemoe"].settings, rows()["gemma3"].settings
MODELS = {
    "granite": ("granite", rows()["granite"].settings),
    "granitemoe": ("granitemoe", GRANITE_MOE),
    # With a square router, and so many experts that the sample leaves some idle.
    "many experts": (
        "granitemoe",
        GRANITE_MOE | {"num_local_experts": 96, "num_experts_per_tok": 1, "intermediate_size": 8},
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    # Nothing here shows in the logits of a short sample.
    "gemma3, long window": (
        "gemma3_text",
        GEMMA3
        | {"sliding_window": 150, "final_logit_softcapping": 1e5, "rope_local_base_freq": 5e5, "rope_scaling": None},
    ),
    "gpt_neox": ("gpt_neox", rows()["gpt_neox"].settings),
}
ROUTES = [("hf", "gguf"), ("gguf", "hf"), ("hf", "hf")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @cache
    def index(model, format):
        folder = save_tiny(tmp_path_factory.mktemp("source") / "original", MODELS[model][0], **MODELS[model][1])
        return index_of(folder if format == "hf" else convert(folder, format, folder.with_name(format)).folder)

    return index


def setting(path, value):
    return config(lambda spec: {path: value})


@mapping
def omit_plus_one(tensors, spec):
    view = tensors["1.mlp_norm.weight"]
    return {"1.mlp_norm.weight": replace(view, pieces=tuple(replace(p, shift=p.shift - 1) for p in view.pieces))}


def shifted_windows(spec):
    return {"layer_types": ("sliding_attention", "full_attention") * 2}


def swapped_bases(spec):
    return {"rope.theta": spec.local_rope.theta, "local_rope.theta": spec.rope.theta}


FAULTS = {
    "router transposed": (
        "many experts",
        mapping(lambda t, spec: {"1.router.weight": transpose(t["1.router.weight"])}),
        logits("layer 1"),
    ),
    "experts used": (
        "granitemoe",
        setting("experts.used", 2),
        "num_experts_per_tok is 2, but the source has 3; logits",
    ),
    "embedding scale lost": ("granite", setting("embedding_scale", 1.0), "embedding_multiplier is 1.*the embedding"),
    "residual scale lost": ("granite", setting("residual_scale", 1.0), "residual_multiplier is 1.*layer 0"),
    "attention scale lost": ("granite", setting("attention.scale", 0.25), logits("layer 0")),
    "logit scale lost": (
        "granitemoe",
        setting("logit_divisor", 1.0),
        "logits_scaling is 1.*the final norm or the head",
    ),
    "soft cap lost": ("gemma3", setting("logit_softcap", None), "softcapping is None.*the final norm or the head"),
    "a far soft cap lost": ("gemma3, long window", setting("logit_softcap", None), "softcapping is None[^;]*$"),
    "+1 omitted": ("gemma3", omit_plus_one, logits("layer 1")),
    "RoPE bases swapped": ("gemma3", config(swapped_bases), "RoPE frequencies differ.*layer 0"),
    "windows shifted": ("gemma3", config(shifted_windows), "sliding windows by layer.*layer 1"),
    "long windows shifted": ("gemma3, long window", config(shifted_windows), "FAILED: sliding windows by layer[^;]*$"),
    "parallel residual lost": ("gpt_neox", setting("parallel_residual", False), logits("layer 0")),
    "whole heads turned": ("gpt_neox", setting("rope.dim", 16), "RoPE frequencies differ.*layer 0"),
}


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught(sources, tmp_path, name, source, target):
    model, plant, message = FAULTS[name]
    plant(run := Run(partial(sources, model, source), Target(target, "bfloat16"), tmp_path / "out"))
    assert re.search(message, verdict := run.verdict()) and "FAILED" in verdict


def idle_experts(index):
    """Those of the second layer to which transformers routes no token of the sample."""
    model, sample = load_hf(index.source.checkpoint.place), default_sample(index.tokenizer, 301, 200)
    tokens, chosen = torch.tensor([sample.tokens]), set()
    experts = model.model.layers[1].block_sparse_moe.experts
    experts.register_forward_pre_hook(lambda module, args: chosen.update(args[1].flatten().tolist()))
    model(tokens, attention_mask=torch.ones_like(tokens), position_ids=torch.tensor([sample.positions]))
    return sorted(set(range(96)) - chosen)


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_two_experts_that_the_sample_never_reaches_are_not_swapped_unseen(sources, tmp_path, source, target):
    first, second, *_ = idle_experts(sources("many experts", "hf"))
    swaps = [(a, b, part) for a, b in ((first, second), (second, first)) for part in ("gate", "up", "down")]
    run = Run(partial(sources, "many experts", source), Target(target), tmp_path / "out")
    mapping(
        lambda t, spec: {f"1.experts.{a}.{part}.weight": t[f"1.experts.{b}.{part}.weight"] for a, b, part in swaps}
    )(run)
    assert re.search(rf"FAILED: weights are not the source's: layers.1.\S+ \(expert {first}\)[^;]*$", run.verdict())
