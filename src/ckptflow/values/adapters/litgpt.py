"""LitGPT's LoRA, as updates to the tensors of a LitGPT checkpoint."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.state_dict import unwrapped
from ckptflow.containers.stored import Count, Stored
from ckptflow.errors import InputError
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import as_type, read_mapping
from ckptflow.values.adapters.base_model import BaseModel
from ckptflow.values.contents import Contents
from ckptflow.values.listings import LITGPT_CONFIG, LITGPT_WEIGHTS
from ckptflow.values.tensors import Tensor, Update


class _Settings(msgspec.Struct):
    lora_r: Count
    lora_alpha: float
    lora_query: bool = False
    lora_key: bool = False
    lora_value: bool = False


class _Heads(msgspec.Struct):
    n_head: Count
    n_query_groups: Count | None = None


def _runs(name: str, rows: int, settings: _Settings, heads: _Heads) -> Iterator[tuple[int, int]]:
    """The first row and the length of each part of a matrix that has a LoRA."""
    if not name.endswith(".qkv.weight"):
        yield 0, rows
        return
    groups = heads.n_query_groups or heads.n_head
    size, top = rows // (heads.n_head + 2 * groups), 0
    for count, is_on in (
        (heads.n_head, settings.lora_query),
        (groups, settings.lora_key),
        (groups, settings.lora_value),
    ):
        if is_on:
            yield top, count * size
        top += count * size


def _pairs(path: Path) -> Iterator[tuple[str, Stored, Stored]]:
    tensors = {unwrapped(name): tensor for name, tensor in read_state_dict(path).items()}
    for module in dict.fromkeys(re.sub(r"\.lora_[AB]$", "", name) for name in tensors):
        a, b = tensors.get(f"{module}.lora_A"), tensors.get(f"{module}.lora_B")
        if not a or not b or len(a.shape) != 2 or len(b.shape) != 2:
            raise InputError(f"{path}: {module} has no pair of matrices lora_A and lora_B; save the adapter again")
        if module.endswith(".attn.attn"):
            raise InputError(
                f"{path}: comes from a LitGPT that interleaved Q, K and V, in an order that changed between versions; "
                "run that version's `litgpt merge_lora`, and convert its lit_model.pth"
            )
        yield module, a, b


def merged(checkpoint: Checkpoint, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> Contents:
    """`config` is the base's model_config.yaml. Without an adapter, nothing changes."""
    contents = Contents(config, dict(tensors))
    if not checkpoint.adapter:
        return contents
    path, settings_path = (Path(checkpoint.adapter[name]) for name in (LITGPT_WEIGHTS, LITGPT_CONFIG))
    settings = as_type(read_mapping(settings_path), _Settings, settings_path)
    base, heads, rank = BaseModel(path, contents), as_type(config, _Heads, checkpoint.place), settings.lora_r
    for module, a, b in _pairs(path):
        shape = base.tensors[name := base.require(f"{module}.weight")].shape
        runs, first = list(_runs(name, shape[0], settings, heads)), 0
        if (a.shape, b.shape) != ((rank * len(runs), shape[-1]), (sum(rows for _, rows in runs), rank)):
            raise base.misfit(
                f"{name} is {list(shape)} there, which with the settings in {LITGPT_CONFIG} rules out "
                f"a LoRA of {list(b.shape)} by {list(a.shape)}"
            )
        for number, (top, rows) in enumerate(runs):
            left, right = b.rows(first, rows), a.rows(number * rank, rank)
            base.update(name, Update(left, right, settings.lora_alpha / rank, top))
            first += rows
    return base.contents()
