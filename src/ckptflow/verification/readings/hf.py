"""Hugging Face folders, which transformers reads itself."""

from functools import partial
from pathlib import Path
from typing import Any

from ckptflow.containers.state_dict import unwrapped, without_wrappers
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping
from ckptflow.verification.quantised import joined
from ckptflow.verification.readings import fp8
from ckptflow.verification.readings.base import Opened, Opening, Reading
from ckptflow.verification.training import open_source
from ckptflow.verification.weight import Weights

_CODEGEN_PARTS = "mp_num"  # the one line in which CodeGen2's own code differs from transformers'


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return read_mapping(Path(checkpoint.configs["config.json"]))


def _set_parts(parts: int, model: Any) -> None:
    for module in model.modules():
        if hasattr(module, _CODEGEN_PARTS):
            setattr(module, _CODEGEN_PARTS, parts)


def _without_trainers_prefix(weights: Weights) -> Weights:
    """A training wrapper that keeps the model as `self.model` saves its head as `model.lm_head`."""
    weights = {unwrapped(name): weight for name, weight in weights.items()}
    while all(name.startswith("model.") for name in weights) and any(
        name.startswith(("model.model.", "model.transformer.", "model.lm_head.")) for name in weights
    ):
        weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
    return weights


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    config = read_config(checkpoint)
    if not opening.is_source:
        stored = joined(opening.files.state_dict(checkpoint.weights.values()), config)
        return Opened(stored, partial(fp8.reading, config, stored))
    config, weights = open_source(checkpoint, config, opening.files.state_dict)
    config, parts = {"model_type": opening.model_type} | config, opening.facts.qkv_parts
    adjust = partial(_set_parts, parts) if parts else None
    return Opened(
        without_wrappers(weights),
        lambda found: Reading(config, fp8.with_fused_experts(_without_trainers_prefix(found)), adjust=adjust),
    )
