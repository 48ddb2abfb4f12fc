"""Tiny models wide enough for MLX's groups of 64, and mlx-lm as their judge."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.architectures import YARN, Tiny, cohere, deepseek, gemma, gpt_oss, lfm2, llama4, mistral, olmo3, qwen

TOKENS = range(3, 300, 7)
PROMPT_TOKENS = 30  # the rest are fed one at a time, through the cache
TANH_GELU = 3e-4  # what mlx-lm's approximation costs a model that has the exact GELU
RECURRENCE = 1e-4  # linear attention: transformers' own chunked and stepwise forms are 2e-5 apart on these models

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
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
_SHARED = {"shared_expert_intermediate_size": 64}
_MIXTRAL = _LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 3}
_LATENT = deepseek.LATENT | {"qk_nope_head_dim": 64, "q_lora_rank": 128, "kv_lora_rank": 256, "v_head_dim": 32}
_GROUPS = deepseek.EXPERTS | {"moe_intermediate_size": 64}
_HYBRID = qwen.HYBRID | SIZES | {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_GEMMA4 = gemma.GEMMA4_MOE | gemma.GEMMA4_EDGE | _GEMMA
_LLAMA4 = llama4.LLAMA4 | SIZES | {"intermediate_size": 64, "num_experts_per_tok": 1, "rms_norm_eps": 1e-6}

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
    "gemma2": Tiny("gemma2", gemma.GEMMA2 | _GEMMA | _ROPE | {"sliding_window": 200}),
    "gemma4_text": Tiny("gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 64, "moe_intermediate_size": 128}),
    "ministral3": Tiny("ministral3", mistral.MINISTRAL3 | SIZES),
    "mixtral": Tiny("mixtral", _MIXTRAL),
    "smollm3": Tiny("smollm3", _LLAMA | {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    "qwen2_moe": Tiny("qwen2_moe", _LLAMA | _EXPERTS | _SHARED | {"tie_word_embeddings": True}),
    "qwen3_moe": Tiny("qwen3_moe", _LLAMA | _EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3_next": Tiny("qwen3_next", _HYBRID | _EXPERTS | _SHARED, RECURRENCE),
    "qwen3_5_text": Tiny("qwen3_5_text", _HYBRID | {"tie_word_embeddings": True, "tokenizer": False}, RECURRENCE),
    "qwen3_5_moe_text": Tiny("qwen3_5_moe_text", _HYBRID | _EXPERTS | _SHARED, RECURRENCE),
    "olmo3": Tiny("olmo3", olmo3.ROWS["olmo3"].settings | SIZES),
    "phi3": Tiny("phi3", _LLAMA | {"partial_rotary_factor": 0.75}),
    "gpt_oss": Tiny("gpt_oss", gpt_oss.ROWS["gpt_oss"].settings | SIZES),
    "deepseek_v3": Tiny(
        "deepseek_v3", SIZES | _GROUPS | _LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
    ),
    "glm4": Tiny("glm4", _LLAMA),
    "glm4_moe": Tiny("glm4_moe", _LLAMA | _GROUPS | {"use_qk_norm": True}),
    "llama4_text": Tiny("llama4_text", _LLAMA4 | {"attention_chunk_size": 16, "floor_scale": 7}),
    "cohere2": Tiny("cohere2", cohere.COHERE2 | _LLAMA),
    "lfm2": Tiny("lfm2", lfm2.LFM2 | _LLAMA | {"block_multiple_of": 64, "conv_bias": True}),
    "gpt2": Tiny("gpt2", _GPT),
    "gpt_neox": Tiny(
        "gpt_neox", SIZES | {"intermediate_size": 768, "rotary_pct": 0.5, "rotary_emb_base": 300}, TANH_GELU
    ),
    "gptj": Tiny("gptj", _GPT),
    "codegen": Tiny("codegen", _GPT),
}

# One for each way of laying out tensors. The others run with the slow tests.
_QUICK = ("llama", "granitemoe", "gemma3_text", "gpt2", "qwen3_5_text", "gpt_oss", "deepseek_v3")


def case(name, *values):
    return pytest.param(name, *values, marks=[] if name in _QUICK else [pytest.mark.slow])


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
