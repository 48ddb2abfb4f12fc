"""Granite: a LLaMA with four multipliers. Granite MoE has experts in place of the MLP."""

from ckptflow.architectures import experts
from ckptflow.architectures.decoder import MLP_BIAS, WIDTH_OF_WHOLE_HEADS
from ckptflow.architectures.llama import LLAMA
from ckptflow.bindings import Binding, Key, Only, implied
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack
from ckptflow.spec.names import EXPERT_DOWN, EXPERT_GATE, EXPERT_UP, ROUTER

GRANITE = LLAMA.variant(
    "granite",
    hf=Binding(
        "GraniteForCausalLM",
        Key("embedding_multiplier", "embedding_scale"),
        Key("residual_multiplier", "residual_scale"),
        Key("attention_multiplier", "attention.scale", default=1.0),
        Key("logits_scaling", "logit_divisor"),
        without=[WIDTH_OF_WHOLE_HEADS.name],
    ),
    gguf=Binding(
        "granite",
        Key("embedding_scale", "embedding_scale"),
        Key("residual_scale", "residual_scale"),
        Key("attention.scale", "attention.scale"),
        Key("logit_scale", "logit_divisor"),
        Only("rope.scaling.finetuned", True),  # false turns RoPE off
    ),
)

GRANITE_MOE = GRANITE.variant(
    "granitemoe",
    hf=Binding(
        "GraniteMoeForCausalLM",
        Key("intermediate_size", "experts.width", "mlp.width"),
        Key("num_local_experts", "experts.count", default=8),
        Key("num_experts_per_tok", "experts.used", default=2),
        without=[MLP_BIAS.name],
        tensors=lambda spec: [
            Row("model.layers.{i}.block_sparse_moe.router.layer.weight", ROUTER),
            Row("model.layers.{i}.block_sparse_moe.input_linear.weight", Stack(EXPERT_GATE, EXPERT_UP)),
            Row("model.layers.{i}.block_sparse_moe.output_linear.weight", EXPERT_DOWN),
        ],
        renames={r"\.block_sparse_moe\.(?=experts\.|router\.weight)": ".mlp.", r"\.mlp\.router\.": ".mlp.gate."},
    ),
    gguf=Binding(
        "granitemoe",
        *experts.GGUF_COUNTS,
        without=[implied("blk.0.ffn_up.bias")],
    ),
)
