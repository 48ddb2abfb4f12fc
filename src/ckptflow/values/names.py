"""How transformers' names in memory, which training saves, differ from those in published files."""

import re
from typing import Any

from ckptflow.containers.state_dict import unwrapped

_OWNERS = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)+")
_GRANITE = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
_MIXTRAL = {".mlp.": ".block_sparse_moe."}
_PUBLISHED = {
    "gpt_neox": {"lm_head.": "embed_out."},
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE),
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), _MIXTRAL),
}
# Each expert's gate, up and down matrix, where a file holds the experts apart.
EXPERT_MATRICES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc\d?)(\.weight)?$")


def published_name(name: str, config: dict[str, Any]) -> str:
    for in_memory, published in _PUBLISHED.get(str(config.get("model_type")), {}).items():
        name = name.replace(in_memory, published)
    return name


def common_name(name: str, config: dict[str, Any]) -> str:
    """The same for a tensor's names in memory and in a file, whichever class wraps the model."""
    return _OWNERS.sub("", published_name(unwrapped(name), config)).replace("tower.vision_model.", "tower.")


def is_conv1d(name: str, config: dict[str, Any], declared: bool = False) -> bool:
    """GPT-2's layers hold their weights as [in, out]. `declared` says that this model has such layers too."""
    return (declared or config.get("model_type") in _CONV1D_MODELS) and _CONV1D_MODULES.search(name) is not None
