from support.architectures import GGML_GELU, Tiny

GEMMA3 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 9,
    "sliding_window_pattern": 3,
    "rope_theta": 5e5,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "final_logit_softcapping": 5.0,
}
GEMMA2 = {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "query_pre_attn_scalar": 24,
    "sliding_window": 9,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 5.0,
}
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 9,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_EDGE = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 301,
    "final_logit_softcapping": 5.0,
}
GEMMA4_MOE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
ROWS = {
    "gemma2": Tiny("gemma2", GEMMA2, GGML_GELU),
    "gemma2, scale folded": Tiny("gemma2", GEMMA2 | {"query_pre_attn_scalar": 96}, GGML_GELU),
    "gemma3": Tiny("gemma3_text", GEMMA3, GGML_GELU),
    "gemma3, scale folded": Tiny("gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 23}, GGML_GELU),
    "gemma3, multimodal": Tiny("gemma3_text", GEMMA3 | {"wrapper": "gemma3"}, GGML_GELU),
    "gemma4": Tiny("gemma4_text", GEMMA4_EDGE, GGML_GELU),
    "gemma4, experts": Tiny("gemma4_text", GEMMA4_MOE, GGML_GELU),
    "gemma4, multimodal": Tiny("gemma4_text", GEMMA4 | {"wrapper": "gemma4", "pad_token_id": 0}, GGML_GELU),
}
