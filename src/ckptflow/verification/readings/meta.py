"""Meta's LLaMA, with its model-parallel shards joined as the ranks would compute together; and Mistral's variant."""

from functools import partial
from typing import Any

import msgspec

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.settings import Count, Overrides
from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import (
    Opened,
    Opening,
    Reading,
    in_layers,
    llama3_rope,
    llama_type,
    read_settings,
    renamed,
    required,
    under_prefix,
    with_unpaired_rope,
)
from ckptflow.verification.weight import Weight, Weights

_LAYER = {
    "attention_norm": "input_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}
_NAMES = in_layers("layers", _LAYER) | {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
}


class _Params(msgspec.Struct):
    dim: Count
    n_layers: Count
    n_heads: Count
    n_kv_heads: int = 0
    vocab_size: int = -1
    multiple_of: Count = 256
    ffn_dim_multiplier: float = 1
    norm_eps: float = 1e-5
    rope_theta: float = 0
    use_scaled_rope: bool = False
    max_seq_len: int = 0
    # Only Mistral's files have the rest.
    hidden_dim: int = 0
    head_dim: int = 0
    sliding_window: int | None = None
    max_position_embeddings: int = 0
    tied_embeddings: bool = False
    moe: Any = None
    yarn: Any = None


def _read(params: _Params, facts: Overrides, weights: Weights) -> Reading:
    if params.moe or params.yarn:
        raise MismatchError("params.json has experts or yarn, which a plain LLaMA has not")
    width, multiple, size = params.dim, params.multiple_of, params.head_dim or params.dim // params.n_heads
    mlp = params.hidden_dim or -(-int(params.ffn_dim_multiplier * int(2 * 4 * width / 3)) // multiple) * multiple
    if required(weights, "layers.0.feed_forward.w1.weight").shape[0] != mlp:
        raise MismatchError(f"params.json gives an MLP of width {mlp}, and the tensors have another")
    theta = params.rope_theta or (1e6 if params.hidden_dim and not params.sliding_window else 1e4)
    plain_rope = {"rope_type": "default", "rope_theta": theta}
    windowed = {"model_type": "mistral", "sliding_window": params.sliding_window}
    rows = required(weights, "tok_embeddings.weight").shape[0]
    config = (windowed if params.sliding_window else llama_type(width, params.n_heads)) | {
        "vocab_size": params.vocab_size if params.vocab_size > 0 else rows,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads or params.n_heads,
        "head_dim": size,
        "max_position_embeddings": params.max_position_embeddings or params.max_seq_len or facts.context,
        "rms_norm_eps": params.norm_eps,
        "rope_parameters": llama3_rope(theta, facts.rope_factor or 8) if params.use_scaled_rope else plain_rope,
        "tie_word_embeddings": params.tied_embeddings,
    }
    return Reading(config, with_unpaired_rope(renamed(weights, _NAMES), size))


def _joined(params: _Params, name: str, parts: list[Weight]) -> Weight:
    """Every rank has its own copy of a norm. They can drift apart a little in training, and the first one counts."""
    module = name.rpartition(".")[0].rpartition(".")[2]
    if module in ("wk", "wv"):  # ranks beyond the K/V heads hold repeats
        parts = parts[:: max(1, len(parts) // (params.n_kv_heads or params.n_heads))]
    if len(parts[0].shape) < 2 or len(parts) == 1:
        return parts[0]
    if module in ("wo", "w2") or (module == "tok_embeddings" and parts[0].shape[1] < params.dim):
        return shaping.side_by_side(parts)
    return shaping.concatenated(parts)


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    params = read_settings(checkpoint.configs["params.json"], _Params)
    shards = [opening.files.state_dict([path]) for _, path in sorted(checkpoint.weights.items())]
    weights = {name: _joined(params, name, [required(shard, name) for shard in shards]) for name in shards[0]}
    return Opened(under_prefix(weights, "") if opening.is_source else weights, partial(_read, params, opening.facts))
