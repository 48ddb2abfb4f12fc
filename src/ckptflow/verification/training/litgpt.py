"""LitGPT's LoRA, as `litgpt/lora.py` runs it."""

from functools import partial
from typing import Any

from ckptflow.containers.state_dict import bare
from ckptflow.verification import shaping
from ckptflow.verification.training.lora import changed_from, misfit, whole, with_lora
from ckptflow.verification.weight import Weight, Weights


def _with_parts(config: dict[str, Any], settings: dict[str, Any], base: Weight, a: Weight, b: Weight) -> Weight:
    """Q, K and V each have an adapter of their own, or none."""
    heads, rank = int(config["n_head"]), int(settings["lora_r"])
    groups = int(config.get("n_query_groups") or heads)
    size = base.shape[0] // (heads + 2 * groups)
    parts = shaping.split(base, heads * size, groups * size, groups * size)
    enabled = [n for n, part in enumerate(("query", "key", "value")) if settings.get(f"lora_{part}")]
    ups, downs = shaping.split(b, *(parts[n].shape[0] for n in enabled)), shaping.split(a, *[rank] * len(enabled))
    for n, up, down in zip(enabled, ups, downs, strict=True):
        parts[n] = with_lora(parts[n], partial(whole, up), partial(whole, down), float(settings["lora_alpha"]) / rank)
    return shaping.concatenated([part if part.is_computed else shaping.mapped(part, lambda x: x) for part in parts])


def adapted(config: dict[str, Any], base: Weights, settings: dict[str, Any], tensors: Weights) -> Weights:
    weights, names = dict(base), {bare(name): name for name in base}
    for module in [key.removesuffix(".lora_A") for key in tensors if key.endswith(".lora_A")]:
        if not (name := names.get(bare(f"{module}.weight"))):
            raise misfit(module)
        a, b = tensors[f"{module}.lora_A"], tensors[f"{module}.lora_B"]
        if module.endswith(".qkv"):
            found = _with_parts(config, settings, base[name], a, b)
        else:
            scale = float(settings["lora_alpha"]) / a.shape[0]
            found = with_lora(base[name], partial(whole, b), partial(whole, a), scale)
        weights[name] = changed_from(base[name], found)
    return weights
