"""Tiny models wide enough for MLX's groups of 64, and mlx-lm as their judge."""

from pathlib import Path

import numpy as np
import torch
from support.architectures import Tiny

TOKENS = range(3, 300, 7)
PROMPT_TOKENS = 30  # the rest are fed one at a time, through the cache
TANH_GELU = 3e-4  # what mlx-lm's approximation costs a model that has the exact GELU

SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 6, "head_dim": 32}
_ROPE = {"rope_theta": 700.0}  # transformers 5 saves it where mlx-lm does not look
_LLAMA = SIZES | _ROPE
_GPT = {"n_embd": 192}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 6.0,
    "attention_bias": True,
}
_GEMMA = {"hidden_size": 256, "intermediate_size": 320, "num_attention_heads": 4, "head_dim": 48, "sliding_window": 9}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 4, "sliding_window_pattern": 3, "query_pre_attn_scalar": 23}

# By architecture.
MODELS = {
    "llama": Tiny("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": Tiny("mistral", _LLAMA | {"head_dim": 64}),
    "qwen2": Tiny("qwen2", _LLAMA | {"tie_word_embeddings": True}),
    "qwen3": Tiny("qwen3", _LLAMA | {"head_dim": 64}),
    "olmo2": Tiny("olmo2", _LLAMA | {"attention_bias": True}),
    "granite": Tiny("granite", _GRANITE | {"mlp_bias": True}),
    "granitemoe": Tiny("granitemoe", _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "gemma3_text": Tiny(
        "gemma3_text",
        _GEMMA3 | _ROPE | {"rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt2": Tiny("gpt2", _GPT),
    "gpt_neox": Tiny(
        "gpt_neox", SIZES | {"intermediate_size": 768, "rotary_pct": 0.5, "rotary_emb_base": 300}, TANH_GELU
    ),
    "gptj": Tiny("gptj", _GPT),
    "codegen": Tiny("codegen", _GPT),
}


def mlx_logits(folder):
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    mx.disable_compile()  # on a CPU it calls a C++ compiler
    model, _ = load_model(Path(folder))
    cache, tokens = make_prompt_cache(model), list(TOKENS)
    steps = [tokens[:PROMPT_TOKENS], *([token] for token in tokens[PROMPT_TOKENS:])]
    logits = mx.concatenate([model(mx.array([step]), cache=cache)[0] for step in steps])
    return torch.from_numpy(np.array(logits.astype(mx.float32)))


def error_of(found, expected):
    """As a share of the largest logit."""
    return float((found - expected).abs().max() / expected.abs().max())
