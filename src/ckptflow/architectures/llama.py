"""LLaMA 1 to 3, and Mistral, which adds a window and drops the biases."""

from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, MLP_BIAS, WIDTH_OF_WHOLE_HEADS
from ckptflow.bindings import Binding, Has, Key, Only
from ckptflow.bindings.gguf_rope import RopeScaling
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import RopePairs
from ckptflow.spec import Spec
from ckptflow.spec.names import K, Q


def paired_q_and_k(spec: Spec) -> list[Row]:
    """For the graphs of llama.cpp whose RoPE turns neighbouring dimensions together."""
    size = spec.attention.head_dim
    return [Row("blk.{i}.attn_q.*", RopePairs(Q, size)), Row("blk.{i}.attn_k.*", RopePairs(K, size))]


LLAMA = DECODER.variant(
    "llama",
    hf=Binding("LlamaForCausalLM", ATTENTION_BIAS, MLP_BIAS, WIDTH_OF_WHOLE_HEADS),
    gguf=Binding(
        "llama",
        Has("blk.0.attn_q.bias", "attention.qkv_bias"),
        Has("blk.0.attn_output.bias", "attention.out_bias"),
        Has("blk.0.ffn_up.bias", "mlp.bias"),
        RopeScaling(has_divisors=True),
        tensors=paired_q_and_k,
    ),
)

MISTRAL = LLAMA.variant(
    "mistral",
    wrappers={"mistral3": {}},
    hf=Binding(
        "MistralForCausalLM",
        Key("sliding_window", "attention.window"),
        Only("layer_types"),  # with it, transformers loads another class
        without=[ATTENTION_BIAS.name, MLP_BIAS.name, WIDTH_OF_WHOLE_HEADS.name],
        defaults={
            "intermediate_size": 14336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
    ),
    gguf=Binding("llama"),
)
