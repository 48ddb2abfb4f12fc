"""MLX folders. A result is read as mlx-lm reads it, which is by fewer keys than transformers reads."""

from functools import partial

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.quantised import joined
from ckptflow.verification.readings.base import Opened, Opening, Reading, with_unpaired_rope
from ckptflow.verification.readings.hf import read_config
from ckptflow.verification.readings.mlx.arguments import Config, required, with_rope_parameters
from ckptflow.verification.readings.mlx.models import MODELS, WRAPPERS
from ckptflow.verification.readings.mlx.weights import for_transformers
from ckptflow.verification.training import open_source
from ckptflow.verification.weight import Weights

_TOWER = "language_model."
_HEADS = ("lm_head.weight", "model.embed_out.weight")


def _text_model(config: Config) -> tuple[str, Config]:
    """Its model_type in transformers, and its part of the config."""
    model_type = config.get("model_type")
    if model_type in WRAPPERS:
        text, types = config.get("text_config") or config, WRAPPERS[model_type].text_types
        return text["model_type"] if text.get("model_type") in types else types[0], text
    if model_type not in MODELS:
        raise MismatchError(f"ckptflow cannot tell how mlx-lm runs a model whose model_type is {model_type!r}")
    return model_type, config


def _text_tower(weights: Weights) -> Weights:
    tower = {name.removeprefix(_TOWER): weight for name, weight in weights.items() if name.startswith(_TOWER)}
    return tower or weights


def _as_source(model_type: str, config: Config, weights: Weights) -> Reading:
    """mlx-lm copies the config of the model that it converts, so that means what it means to transformers."""
    weights = _text_tower(weights)
    is_tied = weights.keys().isdisjoint(_HEADS)
    config = config | {"model_type": model_type, "tie_word_embeddings": is_tied}
    return Reading(config, for_transformers(weights, MODELS[model_type].sanitised))


def _as_result(model_type: str, stated: Config, weights: Weights) -> Reading:
    model, weights = MODELS[model_type], _text_tower(weights)
    if strays := [name for name in weights if not name.startswith(("model.", "lm_head."))]:
        raise MismatchError(f"mlx-lm has no place for {strays[0]}")
    config = {key: stated.get(key, default) for key, default in model.defaults.items()}
    config |= required(stated, *model.required.split()) | {"model_type": model_type, "pad_token_id": None}
    if "max_position_embeddings" in stated:  # most model files have no limit, so this one is only advice
        config.setdefault("max_position_embeddings", stated["max_position_embeddings"])
    computed = model.computed(config, stated, weights)  # which takes out the arguments that it uses up
    config = with_rope_parameters(config | computed)
    if config.get("head_dim", 0) is None:
        del config["head_dim"]
    if config.get("tie_word_embeddings"):
        weights = {name: weight for name, weight in weights.items() if name != _HEADS[0]}
    weights = for_transformers(weights, model.sanitised)
    if config.pop("rope_traditional", False):
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        weights = with_unpaired_rope(weights, head_size)
    return Reading(config, weights)


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    config = read_config(checkpoint)
    if opening.is_source:
        config, weights = open_source(checkpoint, config, opening.files.state_dict)
        return Opened(weights, partial(_as_source, *_text_model(config)))
    weights = joined(opening.files.state_dict(checkpoint.weights.values()), config)
    model_type, stated = _text_model(config)
    if wrapper := WRAPPERS.get(config["model_type"]):
        stated = wrapper.defaults | stated
        weights = weights if wrapper.is_only_way else _text_tower(weights)  # as ckptflow would have planned it
    return Opened(weights, partial(_as_result, model_type, stated))
