"""llama.cpp's `qwen3moe`. It always scales the chosen experts' weights to a sum of one."""

from typing import Any

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import LLAMA_LAYER, QK_NORMS, GgufModel, experts


def mixture(model: GgufModel, *, normalises: bool) -> dict[str, Any]:
    """The experts of every Qwen."""
    counts = model.expert_counts("num_experts")
    width = model.key("expert_feed_forward_length", int, 0) or model.mlp_width // max(counts["num_experts_per_tok"], 1)
    return counts | {"moe_intermediate_size": width, "norm_topk_prob": normalises}


def read(model: GgufModel) -> Reading:
    config = model.llama_config("qwen3_moe") | mixture(model, normalises=True) | {"attention_bias": model.qkv_biases()}
    model.ignore("expert_shared_feed_forward_length")
    model.fuse_experts()
    return Reading(config, model.renamed(LLAMA_LAYER | QK_NORMS | experts()))
