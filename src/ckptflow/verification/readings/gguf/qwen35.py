"""llama.cpp's `qwen35`. It gives value head n the key head n modulo their number; transformers gives each a run."""

from typing import Any

import torch
from torch import Tensor

from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import MLP, GgufModel
from ckptflow.verification.readings.gguf.qwen3next import HYBRID_LAYER, hybrid_config, linear_heads, undo_hybrid_layout
from ckptflow.verification.readings.gguf.qwen3vl import expect_pairs_to_turn

LAYER = HYBRID_LAYER | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}


def _regroup_value_heads(model: GgufModel) -> None:
    heads = linear_heads(model)
    query_and_key_rows = 2 * heads.keys * heads.size

    def values(rows: Tensor) -> Tensor:
        return rows.view(heads.values // max(heads.keys, 1), heads.keys, -1).transpose(0, 1).flatten()

    def qkv(rows: Tensor) -> Tensor:
        return torch.cat([rows[:query_and_key_rows], values(rows[query_and_key_rows:])])

    model.change(r"\.(attn_qkv|ssm_conv1d)\.", lambda weight: shaping.reordered(weight, qkv))
    model.change(r"\.(attn_gate|ssm_(a|dt|alpha|beta))\b", lambda weight: shaping.reordered(weight, values))
    model.change(r"\.ssm_out\.", lambda weight: shaping.columns_reordered(weight, values))


def read_hybrid(model: GgufModel, model_type: str) -> dict[str, Any]:
    """Returns the config, and leaves the tensors in transformers' layout."""
    model.leave_out_draft_layers()
    expect_pairs_to_turn(model)
    _regroup_value_heads(model)
    undo_hybrid_layout(model)
    return hybrid_config(model, model_type)


def read(model: GgufModel) -> Reading:
    return Reading(read_hybrid(model, "qwen3_5_text"), model.renamed(LAYER | MLP))
