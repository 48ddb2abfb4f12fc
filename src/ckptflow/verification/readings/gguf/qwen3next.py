"""llama.cpp's `qwen3next`. Most of its layers have linear attention, whose keys and tensors are named `ssm`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import ATTENTION, QK_NORMS, GgufModel
from ckptflow.verification.readings.gguf.qwen2moe import MIXTURE, with_shared_expert

HYBRID_LAYER = {
    **ATTENTION,
    **QK_NORMS,
    "post_attention_norm": "post_attention_layernorm",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_LAYER = HYBRID_LAYER | MIXTURE | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}


class LinearHeads(NamedTuple):
    keys: int
    values: int
    size: int


def linear_heads(model: GgufModel) -> LinearHeads:
    heads = LinearHeads(*(model.key(f"ssm.{name}", int) for name in ("group_count", "time_step_rank", "state_size")))
    if model.key("ssm.inner_size", int) != heads.values * heads.size:
        raise MismatchError("ssm.inner_size is not ssm.time_step_rank times ssm.state_size")
    return heads


def hybrid_config(model: GgufModel, model_type: str) -> dict[str, Any]:
    if (interval := model.key("full_attention_interval", int, 4)) < 1:
        raise MismatchError(f"full_attention_interval is {interval}")
    heads = linear_heads(model)
    return model.llama_config(model_type, partial=True) | {
        "layer_types": ["linear_attention" if (n + 1) % interval else "full_attention" for n in range(model.layers)],
        "linear_conv_kernel_dim": model.key("ssm.conv_kernel", int),
        "linear_num_key_heads": heads.keys,
        "linear_num_value_heads": heads.values,
        "linear_key_head_dim": heads.size,
        "linear_value_head_dim": heads.size,
    }


def undo_hybrid_layout(model: GgufModel) -> None:
    """llama.cpp stores the rate of decay itself, where transformers stores the logarithm of its negative."""
    model.change(r"\.ssm_a$", lambda weight: shaping.mapped(weight, lambda rates: (-rates).log()))
    model.change(r"\.ssm_conv1d\.", shaping.depthwise)
    model.offset_norms(r"(?<!ssm_)norm\.weight")


def _grouped_by_key_head(heads: LinearHeads, rows: Tensor) -> Tensor:
    parts = rows.split([count * heads.size for count in (heads.keys, heads.keys, heads.values, heads.values)])
    return torch.cat([part.view(heads.keys, -1) for part in parts], dim=1)


def read(model: GgufModel) -> Reading:
    config = hybrid_config(model, "qwen3_next") | with_shared_expert(model, normalises=True)
    for qkv, gate, both in model.pop_pairs("attn_qkv", "attn_gate", "ssm_in"):
        fused = shaping.concatenated([qkv, gate])
        model.weights[both] = shaping.reordered(fused, partial(_grouped_by_key_head, linear_heads(model)))
    undo_hybrid_layout(model)
    model.fuse_experts(may_be_fused=True)
    return Reading(config, model.renamed(_LAYER))
