"""torchtitan's tensors, as its own state-dict adapters hand them to transformers."""

import re
from typing import Any

from ckptflow.verification import shaping
from ckptflow.verification.weight import Weights

_RENAMINGS = (
    (r"^tok_embeddings", "embed_tokens"),
    (r"attention_norm", "input_layernorm"),
    (r"ffn_norm", "post_attention_layernorm"),
    (r"\.attention\.(qkv_linear\.)?w([qkvo])\.", r".self_attn.\2_proj."),
    (r"\.attention\.([qk]_norm)", r".self_attn.\1"),
    (r"\.(feed_forward|moe(\.router)?)\.", ".mlp."),
    (r"\.w1\b", ".gate_proj"),
    (r"\.w2\b", ".down_proj"),
    (r"\.w3\b", ".up_proj"),
    (r"^", "model."),
    (r"^model\.(output|lm_head)", "lm_head"),
)


def for_transformers(config: dict[str, Any], found: Weights) -> Weights:
    if "tok_embeddings.weight" not in found:
        return found
    heads, weights = config["num_attention_heads"], Weights()
    groups, size = config.get("num_key_value_heads") or heads, config.get("head_dim") or config["hidden_size"] // heads
    found = {name: weight for name, weight in found.items() if name.endswith((".weight", ".w1", ".w2", ".w3"))}
    for name in [name for name in found if ".wqkv." in name]:
        fused = found.pop(name)
        for part, own in {"wq": slice(-2), "wk": -2, "wv": -1}.items():
            weight = shaping.reordered(fused, lambda rows, own=own: rows.view(groups, -1, size)[:, own])  # type: ignore[misc]
            found[name.replace("wqkv", part)] = weight
    for name, weight in found.items():
        for pattern, replacement in _RENAMINGS:
            name = re.sub(pattern, replacement, name)
        if len(weight.shape) == 3:
            owner, _, matrix = name.rpartition(".")
            weights |= {f"{owner}.{n}.{matrix}.weight": expert for n, expert in enumerate(shaping.experts(weight))}
        elif name.endswith(("q_proj.weight", "k_proj.weight")) and not config["model_type"].startswith("qwen"):
            weights[name] = shaping.unpaired(weight, size)
        else:
            weights[name] = weight
    return weights
