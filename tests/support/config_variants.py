"""Other values for each field of a config class, found from the class itself so that a new field is varied too."""

import dataclasses

import transformers
from support.architectures import YARN
from support.models import tiny_config

_ROPES = [
    {"rope_type": "default", "rope_theta": 300.0},
    {"rope_type": "default", "partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "linear", "factor": 2.5, "mscale_all_dim": 0.7},
    {"rope_type": "dynamic", "factor": 2.5},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | {"original_max_position_embeddings": 64},
    YARN,
    YARN | {"attention_factor": 1.5},
    YARN | {"beta_fast": 2.0, "beta_slow": 0.25},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    YARN | {"mscale": 0.5, "mscale_all_dim": 0.5},
]
_ACTIVATIONS = ["relu", "gelu", "gelu_pytorch_tanh", "silu"]
_BY_NAME = {
    "hidden_act": _ACTIVATIONS,
    "hidden_activation": _ACTIVATIONS,
    "activation_function": _ACTIVATIONS,
    "use_bidirectional_attention": [True, "all", "vision"],
    "mlp_only_layers": [[0]],
    "moe_layers": [[0, 1], [2]],
    "full_attn_idxs": [[0, 3], None],
    "no_rope_layers": [[1, 0, 1, 1, 1], [1] * 5],
    "summary_type": ["last"],
    "summary_activation": ["tanh"],
    "vocab_size": [317],
}
# What one class takes as a keyword without declaring it, or needs together.
_BESIDE = {
    "use_sliding_window": {"sliding_window": 9, "max_window_layers": 1},
    "enable_moe_block": {"num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 40},
}
_UNDECLARED = ("head_dim", "global_head_dim", "full_attention_interval", "sliding_window_pattern")
# The tokenizer is made to match these, and the weights are drawn afresh.
_NOT_VARIED = ("bos_token_id", "eos_token_id", "initializer_range", "use_cache")


def _ropes(found):
    """Some classes have a RoPE for each type of layer, and some need keys of their own in it."""
    if kinds := [kind for kind, value in found.items() if isinstance(value, dict)]:
        return [found | {kind: {"rope_theta": 3e4} | rope} for kind in kinds for rope in _ROPES]
    needed = ("llama_4_scaling_beta", "original_max_position_embeddings", "mrope_section")
    return [{key: found[key] for key in needed if key in found} | {"rope_theta": 3e4} | rope for rope in _ROPES]


def _others(name, value, annotation):
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name == "rope_parameters":
        return _ropes(value)
    if name == "layer_types":
        return [value[1:] + value[:1], value[:1] * len(value), ["full_attention"] * len(value)]
    unset = [None] if "None" in annotation else []
    if isinstance(value, bool) or "bool" in annotation:
        return [not value]
    if isinstance(value, float) or "float" in annotation:
        return [1e-2 if "eps" in name else 0.6 * value if value else 0.25, *unset]
    if isinstance(value, int) or "int" in annotation:
        if not value or value >= 200:
            return [256 if "position" in name else 2, *unset]
        return [2 * value, *([1] if value < 8 or "window" in name else []), *unset]  # a count, but no size, may be 1
    raise AssertionError(f"no other value is known for {name}: {annotation}")


def variants(row):
    """Changes to the row's settings. transformers may refuse some."""
    config = tiny_config(row.model_type, **row.settings | {"wrapper": None})
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = {field.name: str(field.type) for field in dataclasses.fields(config) if field.name not in inherited}
    values = config.to_dict() | {name: row.settings[name] for name in _UNDECLARED if name in row.settings}
    fields = {name: "" for name in _UNDECLARED if name in values} | fields
    for name, annotation in fields.items():
        value = values.get(config.attribute_map.get(name, name), values.get(name))
        for other in () if name in _NOT_VARIED else _others(name, value, annotation):
            if other != value:
                yield {name: other} | _BESIDE.get(name, {})
