"""Mixtral: a Mistral with experts in place of the MLP. llama.cpp runs it as a LLaMA."""

from ckptflow.architectures import experts
from ckptflow.architectures.llama import MISTRAL
from ckptflow.bindings import Binding, Key, implied
from ckptflow.plan.layout import Row
from ckptflow.spec.names import EXPERT_DOWN, EXPERT_GATE, EXPERT_UP, ROUTER

MIXTRAL = MISTRAL.variant(
    "mixtral",
    hf=Binding(
        "MixtralForCausalLM",
        Key("intermediate_size", "experts.width", "mlp.width"),
        Key("num_local_experts", "experts.count", aliases=("num_experts",)),
        experts.HF_USED,
        defaults={
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        tensors=lambda spec: [
            Row("model.layers.{i}.block_sparse_moe.gate.weight", ROUTER),
            Row("model.layers.{i}.block_sparse_moe.experts.{e}.w1.weight", EXPERT_GATE),
            Row("model.layers.{i}.block_sparse_moe.experts.{e}.w3.weight", EXPERT_UP),
            Row("model.layers.{i}.block_sparse_moe.experts.{e}.w2.weight", EXPERT_DOWN),
        ],
        renames={r"\.block_sparse_moe\.(?=experts\.(gate_up|down)_proj)": ".mlp."},
    ),
    gguf=Binding("llama", *experts.GGUF_COUNTS, without=[implied("blk.0.ffn_up.bias")]),
)
