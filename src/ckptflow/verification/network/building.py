"""Builds transformers' model for a config, on the meta device."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from ckptflow.verification.errors import MismatchError, refusals_of_transformers
from ckptflow.verification.hf_config import STORAGE_KEYS, class_names

# None of these changes a logit. A Mamba layer's memory grows with the square of its chunk.
_FOR_RUNNING = {"use_cache": False, "output_router_logits": False, "chunk_size": 16, "mamba_chunk_size": 16}


def model_class(model_type: object) -> Any:
    if not (names := class_names(model_type)):
        raise MismatchError(f"transformers has no causal language model whose model_type is {model_type!r}")
    return getattr(transformers, names[0])


def build(fields: dict[str, Any]) -> Any:
    transformers.logging.set_verbosity_error()
    kind = model_class(fields.get("model_type"))
    fields = deepcopy({key: value for key, value in fields.items() if key not in (*STORAGE_KEYS, "auto_map")})
    with refusals_of_transformers("transformers rejects the config"):
        config = CONFIG_MAPPING[fields["model_type"]].from_dict(
            transformers.PreTrainedConfig._decode_special_floats(fields)
        )
        is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not fields.get("is_decoder")
        if is_encoder or config.is_encoder_decoder:
            raise MismatchError(f"{fields['model_type']} has an encoder, so it is not a causal language model")
        for each in (config, text := config.get_text_config()):
            for key in _FOR_RUNNING.keys() & vars(each).keys():
                setattr(each, key, _FOR_RUNNING[key])
        config = text if kind.config_class is type(text) else config
        with torch.device("meta"), no_init_weights():
            options = {"attn_implementation": "eager", "experts_implementation": "eager"}
            return kind._from_config(config, dtype=torch.float32, **options).eval()


def _decoder(model: Any) -> nn.Module:
    """Some classes call their head `decoder`."""
    decoder: nn.Module = model.get_decoder()
    return model if isinstance(decoder, nn.Linear) else decoder


def decoder_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The text model's list of layers, and its name. It is the largest list among those nearest the top."""
    lists = {name: each for name, each in _decoder(model).named_modules() if isinstance(each, nn.ModuleList) and each}
    if not lists:
        raise MismatchError("transformers' model has no layers")
    best = max(lists, key=lambda name: (-name.count("."), sum(p.numel() for p in lists[name].parameters())))
    return next(name for name, module in model.named_modules() if module is lists[best]), lists[best]


def with_computed_buffers(model: Any) -> Iterator[tuple[Any, nn.Module]]:
    """The text model's modules that have buffers which no checkpoint holds, each after the model that fills them."""

    def walk(owner: Any, module: nn.Module) -> Iterator[tuple[Any, nn.Module]]:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        if any(module._buffers.get(name) is not None for name in module._non_persistent_buffers_set):
            yield owner, module
        for child in module.children():
            yield from walk(owner, child)

    return walk(model, _decoder(model))


def fill_buffers(owner: Any, module: nn.Module, float_type: torch.dtype = torch.float32) -> None:
    """As `from_pretrained` does. The module's parameters are still on the meta device."""
    for name in module._non_persistent_buffers_set:
        if (buffer := module._buffers.get(name)) is not None:
            dtype = float_type if buffer.is_floating_point() else buffer.dtype
            module._buffers[name] = torch.zeros(buffer.shape, dtype=dtype)
    for parameter in module.parameters():
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    with refusals_of_transformers("transformers rejects the config"), torch.no_grad():
        owner._init_weights(module)
