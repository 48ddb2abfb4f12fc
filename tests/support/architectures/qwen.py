from support.architectures import GGML_L2_NORM, WIDE_HEADS, Tiny

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SHARED = {"shared_expert_intermediate_size": 56}
HYBRID = WIDE_HEADS | {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 3e4, "partial_rotary_factor": 0.5},
}
VL = WIDE_HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 3e4, "mrope_section": [4, 4, 4]}}
ROWS = {
    "qwen2_moe": Tiny("qwen2_moe", EXPERTS | SHARED),
    "qwen3_moe": Tiny("qwen3_moe", WIDE_HEADS | EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": Tiny("qwen3_next", HYBRID | EXPERTS | SHARED, GGML_L2_NORM),
    "qwen3_5": Tiny("qwen3_5_text", HYBRID, GGML_L2_NORM),
    "qwen3_5_moe": Tiny("qwen3_5_moe_text", HYBRID | EXPERTS | SHARED, GGML_L2_NORM),
    "qwen3_5, multimodal": Tiny(
        "qwen3_5_text", HYBRID | {"wrapper": "qwen3_5", "tie_word_embeddings": True}, GGML_L2_NORM
    ),
    "qwen3_5_moe, multimodal": Tiny(
        "qwen3_5_moe_text", HYBRID | EXPERTS | SHARED | {"wrapper": "qwen3_5_moe"}, GGML_L2_NORM
    ),
    "qwen3_vl": Tiny("qwen3_vl_text", VL | {"wrapper": "qwen3_vl"}),
    "qwen3_vl_moe": Tiny("qwen3_vl_moe_text", VL | EXPERTS | {"wrapper": "qwen3_vl_moe", "tie_word_embeddings": False}),
}
