from support.architectures import WIDE_HEADS, YARN, Tiny

EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 5,
    "moe_intermediate_size": 40,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 3,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 6,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 14,
    "q_lora_rank": 44,
    "kv_lora_rank": 28,
    "rms_norm_eps": 1e-6,
}
ROWS = {
    "deepseek_v3": Tiny(
        "deepseek_v3", EXPERTS | LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
    ),
    "deepseek_v3, whole queries": Tiny("deepseek_v3", EXPERTS | LATENT | {"q_lora_rank": None, "topk_group": 4}),
    "glm4": Tiny("glm4", WIDE_HEADS),
    "glm4_moe": Tiny("glm4_moe", EXPERTS | WIDE_HEADS | {"use_qk_norm": True, "attention_bias": True}),
}
