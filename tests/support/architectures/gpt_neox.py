from support.architectures import GGML_GELU, Tiny

SERIAL = {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
ROWS = {
    "gpt_neox": Tiny("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}, GGML_GELU),
    "gpt_neox, serial": Tiny("gpt_neox", SERIAL | {"hidden_act": "gelu_fast"}, GGML_GELU),
}
