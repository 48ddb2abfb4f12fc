"""A checkpoint's tensors as transformers holds them, which is how training saw them."""

from typing import Any

from ckptflow.verification.weight import Weights


def in_memory(config: dict[str, Any], weights: Weights) -> tuple[Weights, Weights]:
    """The model's tensors, renamed and fused; and those that it has no place for."""
    from ckptflow.verification.network.building import build  # imports transformers, which takes seconds
    from ckptflow.verification.network.loading import load

    model = build(config)
    return load(model, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}, weights)
