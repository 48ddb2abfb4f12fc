"""How mlx-lm's model files turn their arguments into a model, in the terms of transformers' configs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import llama_type
from ckptflow.verification.readings.mlx import weights
from ckptflow.verification.weight import Weights

Config = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_SCALING_DEFAULTS: dict[str, Config] = {
    "default": {},
    "linear": {},
    "dynamic": {},
    "proportional": {"partial_rotary_factor": 1.0, "factor": 1.0},
    "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
    "yarn": {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1},
}
_NEARLY_ZERO = 1e-30  # at 0 transformers would ignore both of yarn's mscales


def _nothing(args: Config, stated: Config, stored: Weights) -> Config:
    return {}


class Model(NamedTuple):
    required: str  # the keys that have no default
    defaults: Config = {}
    computed: Callable[[Config, Config, Weights], Config] = _nothing  # from its arguments, config.json and the weights
    sanitised: Callable[[Weights], Weights] = weights.as_they_are  # undoes the model file's own `sanitize`


def required(stated: Config, *keys: str) -> Config:
    if missing := [key for key in keys if key not in stated]:
        raise MismatchError(f"config.json lacks {', '.join(missing)}, without which mlx-lm cannot load it")
    return {key: stated[key] for key in keys}


def _scaling(stated: Config | None) -> Config:
    """As `initialize_rope` takes it."""
    stated = stated or {}
    kind = str(stated.get("type") or stated.get("rope_type", "default")).replace("mrope", "default")
    if kind not in _SCALING_DEFAULTS:
        raise MismatchError(f"mlx-lm does not compute rope_scaling of the type {kind} as transformers does")
    keys = ("factor", *_SCALING_DEFAULTS[kind]) if kind != "default" else ()
    scaling = _SCALING_DEFAULTS[kind] | {key: stated[key] for key in keys if key in stated}
    if kind == "yarn":
        scaling["mscale"] = stated.get("mscale", 1) or _NEARLY_ZERO
        scaling["mscale_all_dim"] = stated.get("mscale_all_dim") or _NEARLY_ZERO
    return scaling | {"rope_type": kind}


def with_rope_parameters(config: Config) -> Config:
    """A model file that has `rope_scaling` among its arguments and has not used it up passes it to every layer."""
    if "rope_scaling" not in config:
        return config
    parameters = _scaling(config["rope_scaling"]) | {"rope_theta": config["rope_theta"]}
    return {key: value for key, value in config.items() if key != "rope_scaling"} | {"rope_parameters": parameters}


def _layer_types(args: Config, default: list[str], *needed: str) -> list[str]:
    kinds: list[str] = args.pop("layer_types", None) or default
    if set(needed) - set(kinds) or len(kinds) != args["num_hidden_layers"]:
        raise MismatchError(f"mlx-lm needs a type for every layer, and among them {' and '.join(needed)}")
    return kinds


def _every(period: int, args: Config, other: str = _SLIDING) -> list[str]:
    return [other if (layer + 1) % period else _FULL for layer in range(args["num_hidden_layers"])]


def _expect(stated: Config, key: str, value: object) -> None:
    if stated.get(key, value) != value:
        raise MismatchError(f"{key} is {stated[key]}, which mlx-lm obeys and transformers' class lacks")


def llama(args: Config, stated: Config, stored: Weights) -> Config:
    if _SLIDING in (kinds := _layer_types(args, _every(1, args), _FULL)):
        return {"model_type": "ministral", "layer_types": kinds}
    return {"sliding_window": None} | llama_type(args["hidden_size"], args["num_attention_heads"])


def smollm3(args: Config, stated: Config, stored: Weights) -> Config:
    return {"layer_types": _layer_types(args, _every(1, args), _FULL)}


def ministral3(args: Config, stated: Config, stored: Weights) -> Config:
    _expect(stated, "layer_types", None)
    given, keys = args["rope_parameters"], ("rope_theta", "llama_4_scaling_beta", "original_max_position_embeddings")
    return {"rope_parameters": _scaling(given) | required(given, *keys)}


def qwen3(args: Config, stated: Config, stored: Weights) -> Config:
    parameters = stated.get("rope_parameters") or {}
    theta = required(parameters | stated, "rope_theta")
    return theta | {"rope_scaling": stated.get("rope_scaling") or parameters}


def qwen3_next(args: Config, stated: Config, stored: Weights) -> Config:
    kinds = _every(args.pop("full_attention_interval"), args, "linear_attention")
    return {"layer_types": _layer_types(args, kinds, _FULL)}


def qwen3_5(args: Config, stated: Config, stored: Weights) -> Config:
    _expect(stated, "norm_topk_prob", True)
    given = stated.get("rope_parameters") or {}
    rope = {
        "rope_theta": given.get("rope_theta", 1e5),
        "partial_rotary_factor": given.get("partial_rotary_factor", 0.25),
    }
    return qwen3_next(args, stated, stored) | rope | {"rope_scaling": given}


def olmo3(args: Config, stated: Config, stored: Weights) -> Config:
    theta = {"rope_theta": args.pop("rope_theta")}
    ropes = {_FULL: _scaling(args.pop("rope_scaling")) | theta, _SLIDING: _scaling(None) | theta}
    return {"layer_types": _layer_types(args, _every(4, args), _FULL, _SLIDING), "rope_parameters": ropes}


def gemma2(args: Config, stated: Config, stored: Weights) -> Config:
    return {"layer_types": _every(1, args)}


def cohere2(args: Config, stated: Config, stored: Weights) -> Config:
    _expect(stated, "layer_norm_bias", False)
    return {"layer_types": _layer_types(args, _every(args.pop("sliding_window_pattern"), args), _FULL)}


def gemma3(args: Config, stated: Config, stored: Weights) -> Config:
    ropes = {
        _FULL: _scaling(args.pop("rope_scaling")) | {"rope_theta": args.pop("rope_theta")},
        _SLIDING: _scaling(None) | {"rope_theta": args.pop("rope_local_base_freq")},
    }
    kinds = _layer_types(args, _every(args.pop("sliding_window_pattern"), args), _FULL)
    return {"layer_types": kinds, "rope_parameters": ropes, "tie_word_embeddings": "lm_head.weight" not in stored}


def gemma4(args: Config, stated: Config, stored: Weights) -> Config:
    usual = {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
    given = {kind: (stated.get("rope_parameters") or usual).get(kind, {}) for kind in (_FULL, _SLIDING)}
    ropes = {kind: _scaling(rope) | {"rope_theta": rope.get("rope_theta", 1e4)} for kind, rope in given.items()}
    kinds = _layer_types(args, _every(args.pop("sliding_window_pattern"), args))
    return {"layer_types": kinds, "rope_parameters": ropes}


def phi3(args: Config, stated: Config, stored: Weights) -> Config:
    """The long factors serve every length."""
    if not (given := stated.get("rope_scaling")):
        return {}
    if required(given, "type", "long_factor")["type"] not in ("longrope", "su"):
        raise MismatchError(f"mlx-lm does not compute rope_scaling of the type {given['type']} as transformers does")
    factors = dict.fromkeys(("short_factor", "long_factor"), given["long_factor"])
    return {"rope_parameters": factors | {"rope_type": "longrope", "rope_theta": args["rope_theta"]}}


def gpt_oss(args: Config, stated: Config, stored: Weights) -> Config:
    """Truncating yarn's ramp is taken as mlx-lm's approximation of the published model, which says not to."""
    given = args.pop("rope_scaling") or {}
    rope = _scaling(given) | {"rope_theta": args["rope_theta"]}
    rope |= {"truncate": given.get("truncate", True)} if rope["rope_type"] == "yarn" else {}
    return {"layer_types": _layer_types(args, _every(2, args), _FULL, _SLIDING), "rope_parameters": rope}


def grouped_experts(args: Config, stated: Config, stored: Weights) -> Config:
    _expect(stated, "moe_layer_freq", 1)
    return {"norm_topk_prob": args["norm_topk_prob"] and args["num_experts_per_tok"] > 1}


def glm4(args: Config, stated: Config, stored: Weights) -> Config:
    _expect(stated, "rope_traditional", True)
    return {}


def llama4(args: Config, stated: Config, stored: Weights) -> Config:
    if args["num_experts_per_tok"] != 1 or args["num_hidden_layers"] < 4:
        raise MismatchError("mlx-lm runs Llama 4 only with one expert for each token, and four layers or more")
    return {"attn_temperature_tuning": bool(args["attn_temperature_tuning"])}


def lfm2(args: Config, stated: Config, stored: Weights) -> Config:
    _expect(args, "block_dim", args["hidden_size"])
    kinds = stated.get("layer_types") or ()
    return {
        "intermediate_size": stated.get("block_ff_dim") or required(stated, "intermediate_size")["intermediate_size"],
        "rope_theta": (stated.get("rope_parameters") or {}).get("rope_theta", stated.get("rope_theta", 1e6)),
        "full_attn_idxs": stated.get("full_attn_idxs") or [n for n, kind in enumerate(kinds) if kind == _FULL],
    }


def gpt_neox(args: Config, stated: Config, stored: Weights) -> Config:
    """mlx-lm has one approximation for both kinds of GELU, and ignores the key that tells them apart."""
    activation = "gelu" if stated.get("hidden_act", "gelu") == "gelu" else "gelu_new"
    return {"intermediate_size": 4 * args["hidden_size"], "hidden_act": activation}
