"""The text towers of Qwen3-VL. On text they are a Qwen3 and a Qwen3-MoE, so they are read as those."""

from ckptflow.architectures import experts
from ckptflow.architectures.qwen import QWEN3
from ckptflow.architectures.qwen_moe import QWEN3_MOE
from ckptflow.bindings import Binding, Ignored
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack, Transpose
from ckptflow.spec.names import EXPERT_DOWN, EXPERT_GATE, EXPERT_UP

_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_FOR_IMAGES = (Ignored("rope.dimension_sections"), Ignored("n_deepstack_layers"))

QWEN3_VL = QWEN3.variant(
    "qwen3_vl_text",
    wrappers={"qwen3_vl": {}},
    settings={"architecture": QWEN3.name},
    hf=Binding("Qwen3VLTextModel", without=["sliding_window", "layer_types"], defaults=_DEFAULTS),
    gguf=Binding("qwen3vl", *_FOR_IMAGES),
)

QWEN3_VL_MOE = QWEN3_MOE.variant(
    "qwen3_vl_moe_text",
    wrappers={"qwen3_vl_moe": {}},
    settings={"architecture": QWEN3_MOE.name},
    hf=Binding(
        "Qwen3VLMoeTextModel",
        without=["sliding_window", experts.HF_NORMALISED.name],
        defaults=_DEFAULTS
        | {
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "tie_word_embeddings": True,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
        },
        # The published files have the experts transposed. transformers, too, tells that by their shape alone.
        tensors=lambda spec: [
            Row("model.layers.{i}.mlp.experts.gate_up_proj", Stack(EXPERT_GATE, EXPERT_UP)),
            Row("model.layers.{i}.mlp.experts.down_proj", EXPERT_DOWN),
            Row("model.layers.{i}.mlp.experts.gate_up_proj", Transpose(Stack(EXPERT_GATE, EXPERT_UP))),
            Row("model.layers.{i}.mlp.experts.down_proj", Transpose(EXPERT_DOWN)),
        ],
    ),
    gguf=Binding("qwen3vlmoe", *_FOR_IMAGES),
)
