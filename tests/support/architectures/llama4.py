from support.architectures import WIDE_HEADS, Tiny

_SCOUT_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 64,
}
LLAMA4 = WIDE_HEADS | {
    "num_hidden_layers": 5,
    "intermediate_size": 40,
    "intermediate_size_mlp": 160,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "interleave_moe_layer_step": 2,
    "rope_parameters": _SCOUT_ROPE,
}
ROWS = {
    "llama4": Tiny("llama4_text", LLAMA4),
    "llama4, multimodal": Tiny("llama4_text", LLAMA4 | {"wrapper": "llama4"}),
}
