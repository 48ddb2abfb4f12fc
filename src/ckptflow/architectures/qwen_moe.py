"""Qwen2-MoE, whose experts have a shared one beside them, and Qwen3-MoE, whose experts do not."""

import msgspec

from ckptflow.architectures import experts
from ckptflow.architectures.decoder import UNTIED
from ckptflow.architectures.qwen import QWEN2, QWEN3
from ckptflow.bindings import Binding, Key
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.bindings.windows import QwenWindow
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings


class _DenseKeys(msgspec.Struct):
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


class DenseLayers(KeyRow):
    name, names = "mlp_only_layers", _DenseKeys.__struct_fields__
    carries = {"experts.dense_layers": "mlp_only_layers (or decoder_sparse_step)"}

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _DenseKeys, self.name)
        step, listed = keys.decoder_sparse_step, keys.mlp_only_layers or ()
        settings["experts.dense_layers"] = tuple(n for n in range(settings["layers"]) if n in listed or (n + 1) % step)

    def write(self, settings: Settings) -> Config:
        return msgspec.structs.asdict(_DenseKeys(1, list(settings["experts.dense_layers"])))


HF_EXPERTS = (Key("num_experts", "experts.count"), experts.HF_USED, experts.HF_WIDTH)
HF_SHARED_WIDTH = Key("shared_expert_intermediate_size", "experts.shared_width")
GGUF_SHARED_WIDTH = Key("expert_shared_feed_forward_length", "experts.shared_width")

QWEN2_MOE = QWEN2.variant(
    "qwen2_moe",
    settings={"experts.shared_is_routed": True, "routing.normalised": False},
    hf=Binding(
        "Qwen2MoeForCausalLM",
        *HF_EXPERTS,
        HF_SHARED_WIDTH,
        experts.HF_NORMALISED,
        DenseLayers(),
        Key("qkv_bias", "attention.qkv_bias"),
        QwenWindow(lambda layer, limit: layer < limit and layer % 2 == 0),
        defaults={
            "hidden_size": 2048,
            "intermediate_size": 5632,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        },
        tensors=lambda spec: experts.shared_expert("mlp.shared_expert"),
    ),
    gguf=Binding("qwen2moe", *experts.GGUF_COUNTS, experts.GGUF_WIDTH, GGUF_SHARED_WIDTH, UNTIED),
)

QWEN3_MOE = QWEN3.variant(
    "qwen3_moe",
    hf=Binding(
        "Qwen3MoeForCausalLM",
        *HF_EXPERTS,
        Key("num_experts", "experts.count", aliases=("num_local_experts",)),
        experts.HF_NORMALISED,
        DenseLayers(),
        QwenWindow(lambda layer, limit: True),
        without=["layer_types"],
        defaults={
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "head_dim": None,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
        },
    ),
    gguf=Binding("qwen3moe", *experts.GGUF_COUNTS, experts.GGUF_WIDTH),
)
