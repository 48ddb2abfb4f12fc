"""The keys of published configs that bear on the function, in the spellings that they were published in."""

ORIGINAL = "original_max_position_embeddings"


def _config(model_type, vocab, width, mlp, layers, heads, kv_heads, context, **more):
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": context}
    return {"model_type": model_type} | {key: value for key, value in sizes.items() if value} | more


def _tower(wrapper, text, **more):
    return {"model_type": wrapper, "text_config": text} | more


def _full_every(period, layers, others="sliding_attention"):
    return {"layer_types": [others if (layer + 1) % period else "full_attention" for layer in range(layers)]}


def _experts(count, used, width, **more):
    return {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width} | more


def _gemma4(width, mlp, layers, heads, kv_heads, period, **more):
    ropes = {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    }
    shared = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0, "rope_parameters": ropes}
    text = _config("gemma4_text", 262144, width, mlp, layers, heads, kv_heads, 131072, **shared | more)
    return _tower("gemma4", text | _full_every(period, layers), tie_word_embeddings=True)


def _longrope(pairs):
    """The factors stand in for the published ones, which are as many and as arbitrary."""
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.0 + n for n in range(pairs)]}
    return {"rope_scaling": {"type": "longrope"} | factors, ORIGINAL: 4096, "sliding_window": 262144}


_QWEN3 = {"head_dim": 128, "rope_theta": 1e6, "use_sliding_window": False, "sliding_window": None}
_MROPE = {"mrope_interleaved": True, "rope_type": "default"}
_VL = {"head_dim": 128, "rope_theta": 5e6, "rope_scaling": _MROPE | {"mrope_section": [24, 20, 20]}}
_QWEN3_5 = {
    "head_dim": 256,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": _MROPE | {"mrope_section": [11, 11, 10], "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_GEMMA4_EDGE = {"sliding_window": 512, "hidden_size_per_layer_input": 256, "num_global_key_value_heads": None}
_GEMMA4_LARGE = {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_YARN = {"type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL_ROPE = _YARN | {"factor": 16.0, ORIGINAL: 16384, "llama_4_scaling_beta": 0.1, "rope_theta": 1e6}
_LLAMA4 = {"head_dim": 128, "intermediate_size_mlp": 16384, "attention_chunk_size": 8192, "no_rope_layers": []}
_SCOUT_ROPE = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, ORIGINAL: 8192}
_OLMO_ROPE = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 8192, "attention_factor": 1.2079441541679836}

# fmt: off
PUBLISHED = {
    "Qwen3-235B-A22B": _config(
        "qwen3_moe", 151936, 4096, 12288, 94, 64, 4, 40960, **_QWEN3, **_experts(128, 8, 1536, norm_topk_prob=True),
        decoder_sparse_step=1, mlp_only_layers=[], max_window_layers=94),
    "Qwen1.5-MoE-A2.7B": _config(
        "qwen2_moe", 151936, 2048, 5632, 24, 16, 16, 8192, **_experts(60, 4, 1408, norm_topk_prob=False),
        shared_expert_intermediate_size=5632, sliding_window=32768, use_sliding_window=False, max_window_layers=21),
    "Qwen3-Next-80B-A3B": _config(
        "qwen3_next", 151936, 2048, 5120, 48, 16, 2, 262144, **_experts(512, 10, 512, norm_topk_prob=True),
        head_dim=256, full_attention_interval=4, partial_rotary_factor=0.25, rope_theta=1e7, rope_scaling=None),
    "Qwen3.5-27B": _tower("qwen3_5", _config(
        "qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, 262144, **_QWEN3_5, **_full_every(4, 64, "linear_attention"),
        linear_num_value_heads=48)),
    "Qwen3.5-35B-A3B": _tower("qwen3_5_moe", _config(
        "qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, 262144, **_QWEN3_5, **_experts(256, 8, 512),
        **_full_every(4, 40, "linear_attention"), mlp_only_layers=[])),
    "Qwen3-VL-8B": _tower("qwen3_vl", _config("qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8, 262144, **_VL)),
    "Qwen3-VL-30B-A3B": _tower("qwen3_vl_moe", _config(
        "qwen3_vl_moe_text", 151936, 2048, 6144, 48, 32, 4, 262144, **_VL, **_experts(128, 8, 768)),
        tie_word_embeddings=False),
    "gemma-2-9b": _config("gemma2", 256000, 3584, 14336, 42, 16, 8, 8192, head_dim=256, query_pre_attn_scalar=256),
    "gemma-2-27b": _config("gemma2", 256000, 4608, 36864, 46, 32, 16, 8192, head_dim=128, query_pre_attn_scalar=144),
    "gemma-3-4b": _tower("gemma3", _config(
        "gemma3_text", None, 2560, 10240, 34, None, None, None, sliding_window=1024,
        rope_scaling={"factor": 8.0, "rope_type": "linear"})),
    "gemma-3-27b": _tower("gemma3", _config(
        "gemma3_text", None, 5376, 21504, 62, 32, 16, None, sliding_window=1024, head_dim=128,
        query_pre_attn_scalar=168, rope_scaling={"factor": 8.0, "rope_type": "linear"})),
    "gemma-4-E2B": _gemma4(1536, 6144, 35, 8, 1, 5, **_GEMMA4_EDGE, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "gemma-4-E4B": _gemma4(2560, 10240, 42, 8, 2, 6, **_GEMMA4_EDGE, num_kv_shared_layers=18),
    "gemma-4-31B": _gemma4(
        5376, 21504, 60, 32, 16, 6, **_GEMMA4_LARGE, num_global_key_value_heads=4, num_experts=None,
        top_k_experts=None, moe_intermediate_size=None),
    "gemma-4-26B-A4B": _gemma4(
        2816, 2112, 30, 16, 8, 6, **_GEMMA4_LARGE, num_global_key_value_heads=2, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704),
    "gpt-oss-20b": _config(
        "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, **_full_every(2, 24), head_dim=64, num_local_experts=32,
        num_experts_per_tok=4, sliding_window=128, swiglu_limit=7.0, rope_theta=150000,
        rope_scaling=_GPT_OSS_ROPE | {ORIGINAL: 4096}),
    "Phi-3.5-mini": _config("phi3", 32064, 3072, 8192, 32, 32, 32, 131072, **_longrope(48)),
    "Phi-4-mini": _config(
        "phi3", 200064, 3072, 8192, 32, 24, 8, 131072, **_longrope(48), partial_rotary_factor=0.75,
        tie_word_embeddings=True),
    "phi-4": _config(
        "phi3", 100352, 5120, 17920, 40, 40, 10, 16384, **{ORIGINAL: 16384}, rope_theta=250000, sliding_window=None),
    "Ministral-3-3B": _tower("mistral3", _config(
        "ministral3", 131072, 3072, 9216, 26, 32, 8, 262144, head_dim=128, rope_parameters=_MINISTRAL_ROPE,
        sliding_window=None, tie_word_embeddings=True)),
    "Mistral-Small-3.2": _tower("mistral3", _config(
        "mistral", 131072, 5120, 32768, 40, 32, 8, 131072, head_dim=128, rope_theta=1e9, sliding_window=None)),
    "Mixtral-8x7B": _config(
        "mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, num_local_experts=8, num_experts_per_tok=2, rope_theta=1e6,
        sliding_window=None),
    "SmolLM3-3B": _config(
        "smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, **_full_every(1, 36), no_rope_layer_interval=4,
        no_rope_layers=[1, 1, 1, 0] * 9, rope_theta=5e6, sliding_window=None, use_sliding_window=False),
    "DeepSeek-V3": _config(
        "deepseek_v3", 129280, 7168, 18432, 61, 128, 128, 163840, rope_theta=10000, rms_norm_eps=1e-6,
        rope_scaling=_YARN | {"factor": 40.0, ORIGINAL: 4096}, scoring_func="sigmoid", topk_method="noaux_tc",
        moe_layer_freq=1, n_group=8, topk_group=4, num_nextn_predict_layers=1),
    "GLM-4-9B-0414": _config(
        "glm4", 151552, 4096, 13696, 40, 32, 2, 32768, head_dim=128, attention_bias=True, partial_rotary_factor=0.5),
    "GLM-4.5": _config(
        "glm4_moe", 151552, 5120, 12288, 92, 96, 8, 131072, head_dim=128, attention_bias=True, use_qk_norm=True,
        partial_rotary_factor=0.5, n_routed_experts=160, moe_intermediate_size=1536, first_k_dense_replace=3,
        routed_scaling_factor=2.5, n_group=1, topk_group=1, rope_theta=1e6, num_nextn_predict_layers=1),
    "Llama-4-Scout": _tower("llama4", _config(
        "llama4_text", 202048, 5120, 8192, 48, 40, 8, 10485760, **_LLAMA4, num_local_experts=16, use_qk_norm=True,
        rope_scaling=_SCOUT_ROPE)),
    "Llama-4-Maverick": _tower("llama4", _config(
        "llama4_text", 202048, 5120, 8192, 48, 40, 8, 1048576, **_LLAMA4, num_local_experts=128, use_qk_norm=False,
        interleave_moe_layer_step=2, rope_scaling=None)),
    "Olmo-3-7B": _config(
        "olmo3", 100278, 4096, 11008, 32, 32, 32, 65536, **_full_every(4, 32), sliding_window=4096, rope_theta=500000,
        rope_scaling=_OLMO_ROPE | {"beta_fast": 32.0, "beta_slow": 1.0}),
    "c4ai-command-r7b": _config(
        "cohere2", 256000, 4096, 14336, 32, 32, 8, 132096, head_dim=128, logit_scale=0.25, rope_theta=50000,
        sliding_window=4096, sliding_window_pattern=4, rotary_pct=1.0),
    "LFM2-1.2B": _config(
        "lfm2", 65536, 2048, None, 16, 32, 8, 128000, block_ff_dim=12288, block_auto_adjust_ff_dim=True,
        block_multiple_of=256, conv_L_cache=3, full_attn_idxs=[2, 5, 8, 10, 12, 14], rope_theta=1e6),
}
# fmt: on
