from support.architectures import WIDE_HEADS, YARN, Tiny

GPT_OSS = WIDE_HEADS | {"num_hidden_layers": 3, "num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 9}
ROWS = {"gpt_oss": Tiny("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": True}})}
