"""Qwen2, with biases on Q, K and V, and Qwen3, which norms each head of Q and K instead."""

from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, PLAIN_HEAD_DIM
from ckptflow.bindings import Binding, Has
from ckptflow.bindings.windows import LayerTypes, QwenWindow

QWEN2 = DECODER.variant(
    "qwen2",
    settings={"attention.qkv_bias": True},
    hf=Binding(
        "Qwen2ForCausalLM",
        QwenWindow(),
        LayerTypes(),
        defaults={
            "vocab_size": 151936,
            "intermediate_size": 22016,
            "num_key_value_heads": 32,
            "max_position_embeddings": 32768,
        },
    ),
    gguf=Binding("qwen2", Has("blk.0.attn_q.bias", "attention.qkv_bias"), PLAIN_HEAD_DIM),
)

QWEN3 = QWEN2.variant(
    "qwen3",
    settings={"attention.qkv_bias": False, "attention.qk_norm": "per head"},
    hf=Binding("Qwen3ForCausalLM", ATTENTION_BIAS, defaults={"head_dim": 128}),
    gguf=Binding("qwen3", without=[PLAIN_HEAD_DIM.name]),
)
