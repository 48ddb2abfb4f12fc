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
ROWS = {
    "gemma3": Tiny("gemma3_text", GEMMA3, GGML_GELU),
    "gemma3, scale folded": Tiny("gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 23}, GGML_GELU),
}
