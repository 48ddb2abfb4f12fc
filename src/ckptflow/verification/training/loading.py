"""A checkpoint's tensors as transformers holds them, which is how training saw them."""

from typing import Any

from ckptflow.verification.weight import Weights


def in_memory(config: dict[str, Any], weights: Weights) -> tuple[Weights, Weights]:
    """The model's tensors, renamed and fused; and those that it has no place for."""
    from ckptflow.verification.network.building import build  # imports transformers, which takes seconds
    from ckptflow.verification.network.loading import load

    model = build(config)
    return load(model, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}, weights)


def ties_embeddings(config: dict[str, Any], default: bool) -> bool:
    """`default` is for a model that transformers does not have."""
    fields = (config.get("text_config") or {}) | config
    if "tie_word_embeddings" in fields:
        return bool(fields["tie_word_embeddings"])
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    model_type = str(config.get("model_type"))
    return (
        bool(getattr(CONFIG_MAPPING[model_type], "tie_word_embeddings", default))
        if model_type in CONFIG_MAPPING
        else default
    )
