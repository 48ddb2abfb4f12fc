from support.architectures import GGML_GELU, Tiny

ROWS = {
    "llama": Tiny("llama"),
    "mistral": Tiny("mistral", {"head_dim": 32}),
    "qwen2": Tiny("qwen2"),
    "qwen3": Tiny("qwen3", {"head_dim": 32}),
    "gpt2": Tiny("gpt2", error=GGML_GELU),
}
