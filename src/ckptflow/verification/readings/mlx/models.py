"""What each of mlx-lm's model files reads of a config, from its `ModelArgs`, and what its code fixes.

A key that is not listed is not passed to transformers, whose default for it is what mlx-lm does unless `fixed` has it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import llama_type
from ckptflow.verification.readings.mlx import weights
from ckptflow.verification.weight import Weights

Config = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _nothing(args: Config, stated: Config, stored: Weights) -> Config:
    return {}


class Model(NamedTuple):
    required: str  # the keys that have no default
    defaults: Config = {}
    fixed: Config = {}
    computed: Callable[[Config, Config, Weights], Config] = _nothing  # from its arguments, config.json and the weights
    sanitised: Callable[[Weights], Weights] = weights.as_they_are  # undoes the model file's own `sanitize`


class Wrapper(NamedTuple):
    text_type: str
    defaults: Config = {}
    is_only_way: bool = False  # mlx-lm has no model file for the text model alone


def _llama(args: Config, stated: Config, stored: Weights) -> Config:
    kinds = args.pop("layer_types") or [_FULL] * args["num_hidden_layers"]
    if _FULL not in kinds or len(kinds) != args["num_hidden_layers"]:
        raise MismatchError("mlx-lm needs layer_types to list every layer, and one of them to be full_attention")
    if _SLIDING in kinds:
        return {"model_type": "ministral", "layer_types": kinds}
    return {"sliding_window": None} | llama_type(args["hidden_size"], args["num_attention_heads"])


def _qwen3(args: Config, stated: Config, stored: Weights) -> Config:
    """The one model file of its time that also knows transformers 5's spelling."""
    parameters = stated.get("rope_parameters") or {}
    if not (theta := args["rope_theta"] or parameters.get("rope_theta")):
        raise MismatchError("config.json lacks rope_theta, without which mlx-lm cannot load it")
    return {"rope_theta": theta, "rope_scaling": args["rope_scaling"] or parameters or None}


def _every(period: int, args: Config, other: str) -> list[str]:
    if not 0 < period <= args["num_hidden_layers"]:
        raise MismatchError(f"mlx-lm cannot run a model that has fewer layers than its period of {period}")
    return [other if (layer + 1) % period else _FULL for layer in range(args["num_hidden_layers"])]


def _gemma3(args: Config, stated: Config, stored: Weights) -> Config:
    kinds = _every(args.pop("sliding_window_pattern"), args, _SLIDING)
    return {"layer_types": kinds, "tie_word_embeddings": "lm_head.weight" not in stored}


def _gpt_neox(args: Config, stated: Config, stored: Weights) -> Config:
    """mlx-lm has one approximation for both kinds of GELU, and ignores the key that tells them apart."""
    activation = "gelu" if stated.get("hidden_act", "gelu") == "gelu" else "gelu_new"
    return {"intermediate_size": 4 * args["hidden_size"], "hidden_act": activation}


_SIZES = "hidden_size num_hidden_layers intermediate_size num_attention_heads rms_norm_eps vocab_size"
_GRANITE = (
    f"{_SIZES} logits_scaling attention_multiplier embedding_multiplier residual_multiplier "
    "max_position_embeddings num_key_value_heads attention_bias rope_theta"
)
_SCALED_AND_TIED = {"rope_scaling": None, "tie_word_embeddings": True}
_LLAMA_KEYS = _SCALED_AND_TIED | {
    "head_dim": None,
    "num_key_value_heads": None,
    "attention_bias": False,
    "mlp_bias": False,
    "rope_theta": 10000.0,
    "rope_traditional": False,
}
_LLAMA = Model(_SIZES, _LLAMA_KEYS | {"layer_types": None, "sliding_window": None}, computed=_llama)

MODELS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Model(f"{_SIZES} num_key_value_heads", _SCALED_AND_TIED | {"rope_theta": 1e6, "rope_traditional": False}),
    "qwen3": Model(
        f"{_SIZES} num_key_value_heads max_position_embeddings head_dim tie_word_embeddings",
        {"rope_theta": None, "rope_scaling": None},
        computed=_qwen3,
    ),
    "olmo2": Model(_SIZES, _LLAMA_KEYS),
    "granite": Model(f"{_GRANITE} mlp_bias", _SCALED_AND_TIED),
    "granitemoe": Model(f"{_GRANITE} num_local_experts num_experts_per_tok", _SCALED_AND_TIED),
    "gemma3_text": Model(
        "",
        {
            "hidden_size": 1152,
            "num_hidden_layers": 26,
            "intermediate_size": 6912,
            "num_attention_heads": 4,
            "head_dim": 256,
            "rms_norm_eps": 1e-6,
            "vocab_size": 262144,
            "num_key_value_heads": 1,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "query_pre_attn_scalar": 256,
            "sliding_window": 512,
            "sliding_window_pattern": 6,
            "rope_scaling": None,
        },
        computed=_gemma3,
    ),
    "gpt2": Model("n_ctx n_embd n_head n_layer n_positions layer_norm_epsilon vocab_size", sanitised=weights.gpt2),
    "gpt_neox": Model(
        "max_position_embeddings hidden_size num_attention_heads num_hidden_layers layer_norm_eps vocab_size "
        "rotary_emb_base rotary_pct",
        {"use_parallel_residual": True},
        computed=_gpt_neox,
        sanitised=weights.gpt_neox,
    ),
    "gptj": Model(
        "",
        {
            "n_embd": 4096,
            "vocab_size": 50400,
            "layer_norm_epsilon": 1e-5,
            "n_positions": 2048,
            "n_head": 16,
            "rotary_dim": 64,
            "n_layer": 28,
        },
        sanitised=weights.gptj,
    ),
}
WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208})
}
