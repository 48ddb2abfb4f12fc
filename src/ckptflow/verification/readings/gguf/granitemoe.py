"""llama.cpp's `granitemoe`: Granite with a mixture of experts."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.granite import granite_config
from ckptflow.verification.readings.gguf.model import ATTENTION, GgufModel, experts

_LAYER = ATTENTION | {"ffn_norm": "post_attention_layernorm"} | experts("block_sparse_moe", "router")


def read(model: GgufModel) -> Reading:
    config, divisors = granite_config(model, "granitemoe") | model.expert_counts(), model.rope_divisors()
    model.unpair_rope()
    model.fuse_experts()
    return Reading(config, model.renamed(_LAYER), divisors)
