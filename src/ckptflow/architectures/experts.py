"""Rows that the mixtures of experts share."""

from ckptflow.bindings import Key, Require
from ckptflow.plan.layout import Row
from ckptflow.spec import Settings
from ckptflow.spec.names import SHARED_DOWN, SHARED_GATE, SHARED_UP

LLAMA_CPP_MAX_EXPERTS = 512


def _runnable_count(settings: Settings) -> str | None:
    if not 0 < (count := settings["experts.count"]) <= LLAMA_CPP_MAX_EXPERTS:
        return f"the number of experts is {count}, and llama.cpp takes 1 to {LLAMA_CPP_MAX_EXPERTS}"
    return None


def shared_expert(module: str) -> list[Row]:
    """As transformers has it, under this module of a layer."""
    parts = {"gate": SHARED_GATE, "up": SHARED_UP, "down": SHARED_DOWN}
    return [Row(f"model.layers.{{i}}.{module}.{name}_proj.weight", part) for name, part in parts.items()]


HF_USED = Key("num_experts_per_tok", "experts.used")
HF_WIDTH = Key("moe_intermediate_size", "experts.width")
HF_NORMALISED = Key("norm_topk_prob", "routing.normalised")
RUNNABLE_COUNT = Require("experts", _runnable_count)
GGUF_COUNTS = (Key("expert_count", "experts.count"), Key("expert_used_count", "experts.used"), RUNNABLE_COUNT)
GGUF_WIDTH = Key("expert_feed_forward_length", "experts.width")
