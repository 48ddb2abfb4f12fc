"""LitGPT, as it loads and runs a checkpoint."""

from functools import partial

import torch

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification import shaping
from ckptflow.verification.readings.base import Opened, Opening, read_settings, under_prefix
from ckptflow.verification.readings.litgpt.config import CONFIG, Config
from ckptflow.verification.readings.litgpt.models import read, with_qkv_apart
from ckptflow.verification.training import open_litgpt_source

__all__ = ["open_checkpoint", "with_qkv_apart"]


def _regrouped(config: Config, rows: torch.Tensor) -> torch.Tensor:
    """As LitGPT does on loading the older `attn.attn`, which holds Q, K and V group by group."""
    sizes = [count * config.head_size for count in (config.n_head // config.n_query_groups, 1, 1)]
    return torch.cat([part.flatten() for part in rows.view(config.n_query_groups, -1).split(sizes, dim=1)])


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    config = read_settings(checkpoint.configs[CONFIG], Config)
    weights = open_litgpt_source(checkpoint, opening.files.state_dict)
    weights = under_prefix(weights, "transformer.") if opening.is_source else weights
    for name in [name for name in weights if ".attn.attn." in name]:
        weights[name.replace("attn.attn", "attn.qkv")] = shaping.reordered(
            weights.pop(name), partial(_regrouped, config)
        )
    return Opened(weights, partial(read, config))
