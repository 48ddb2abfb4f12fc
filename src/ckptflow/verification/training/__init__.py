"""Reads what training leaves behind, sharing no code with `values`."""

from collections.abc import Callable, Iterable
from typing import Any

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.weight import Weights


def open_source(
    checkpoint: Checkpoint, config: dict[str, Any], state_dict: Callable[[Iterable[str]], Weights]
) -> tuple[dict[str, Any], Weights]:
    """A Hugging Face source as a plain model: its config, and its tensors under names that transformers loads.

    `config` is config.json, and `state_dict` opens safetensors and torch files.
    """
    return config, state_dict(checkpoint.weights.values())
