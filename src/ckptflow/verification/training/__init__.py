"""Reads what training leaves behind, sharing no code with `values`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ckptflow.containers.state_dict import without_wrappers
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping
from ckptflow.verification.training import dequantisers, litgpt, peft, shards, torchtitan
from ckptflow.verification.training.lora import without_updates
from ckptflow.verification.weight import Weights

__all__ = ["open_litgpt_source", "open_source", "without_updates"]

StateDict = Callable[[Iterable[str]], Weights]  # opens safetensors and torch files


def _adapter_files(checkpoint: Checkpoint, config_name: str, state_dict: StateDict) -> tuple[dict[str, Any], Weights]:
    tensors = state_dict(path for name, path in checkpoint.adapter.items() if name != config_name)
    return read_mapping(Path(checkpoint.adapter[config_name])), without_wrappers(tensors)


def open_source(
    checkpoint: Checkpoint, config: dict[str, Any], state_dict: StateDict
) -> tuple[dict[str, Any], Weights]:
    """A Hugging Face source as a plain model: its config, and its tensors under names that transformers loads."""
    if weights := shards.open_shards([Path(path) for path in checkpoint.weights.values()]):
        weights = torchtitan.for_transformers(config, without_wrappers(weights))
    else:
        config, weights = dequantisers.dequantised(
            config, state_dict(checkpoint.weights.values()), checkpoint.format == "mlx"
        )
    if not checkpoint.adapter:
        return config, weights
    return peft.adapted(config, weights, *_adapter_files(checkpoint, "adapter_config.json", state_dict))


def open_litgpt_source(checkpoint: Checkpoint, state_dict: StateDict) -> Weights:
    """Under LitGPT's own names."""
    weights = state_dict(checkpoint.weights.values())
    if not checkpoint.adapter:
        return weights
    config = read_mapping(Path(checkpoint.configs["model_config.yaml"]))
    return litgpt.adapted(config, weights, *_adapter_files(checkpoint, "hyperparameters.yaml", state_dict))
