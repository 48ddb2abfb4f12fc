from support.architectures import WIDE_HEADS, YARN, Tiny

_GROWING = {"original_max_position_embeddings": 20, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 = WIDE_HEADS | {"rope_parameters": YARN | _GROWING | {"beta_fast": 2.0, "beta_slow": 0.25}}
ROWS = {
    "mixtral": Tiny("mixtral", WIDE_HEADS | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "ministral3": Tiny("ministral3", MINISTRAL3),
    "ministral3, multimodal": Tiny("ministral3", MINISTRAL3 | {"wrapper": "mistral3", "tie_word_embeddings": True}),
    "mistral, multimodal": Tiny("mistral", WIDE_HEADS | {"wrapper": "mistral3"}),
}
