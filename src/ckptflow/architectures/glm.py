"""GLM-4, with norms after each part too, and GLM-4.5, with DeepSeek's experts. Both turn half of each head."""

from ckptflow.architectures import decoder, deepseek, experts, phi
from ckptflow.bindings import Binding, Has, Key, implied
from ckptflow.bindings.hf_rope import SHARE, Rope
from ckptflow.plan.layout import Row
from ckptflow.spec.names import MLP_NORM, POST_ATTENTION_NORM, POST_MLP_NORM


def _qk_norm(name: str) -> Key:
    return Key(
        name,
        "attention.qk_norm",
        kind=bool,
        read=lambda is_on, settings: "per head" if is_on else None,
        write=lambda norm, settings: norm is not None,
    )


_GLM = decoder.DECODER.variant(
    "glm",
    family="glm",
    hf=Binding(
        "",
        Key("attention_bias", "attention.qkv_bias"),
        Rope(share=SHARE),
        defaults={"vocab_size": 151552, "max_position_embeddings": 131072, SHARE: 0.5},
    ),
    gguf=Binding("", Has("blk.0.attn_q.bias", "attention.qkv_bias"), without=[decoder.WHOLE_HEADS_TURNED.name]),
)

GLM4 = _GLM.variant(
    "glm4",
    settings={"norms.after_attention": True, "norms.after_mlp": True, "rope.interleaved": True},
    hf=Binding(
        "Glm4ForCausalLM",
        defaults={
            "intermediate_size": 13696,
            "num_hidden_layers": 40,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "rms_norm_eps": 1.5625e-7,
            "attention_bias": True,
        },
        tensors=lambda spec: [
            Row("model.layers.{i}.post_self_attn_layernorm.weight", POST_ATTENTION_NORM),
            Row("model.layers.{i}.post_attention_layernorm.weight", MLP_NORM),
            phi.HF_GATE_UP,
            Row("model.layers.{i}.post_mlp_layernorm.weight", POST_MLP_NORM),
        ],
    ),
    gguf=Binding("glm4", tensors=lambda spec: [phi.GGUF_GATE_UP]),
)

GLM4_MOE = _GLM.variant(
    "glm4_moe",
    settings=deepseek.ROUTING,
    hf=Binding(
        "Glm4MoeForCausalLM",
        *deepseek.HF_EXPERTS,
        _qk_norm("use_qk_norm"),
        defaults=deepseek.HF_DEFAULTS
        | {
            "intermediate_size": 10944,
            "num_hidden_layers": 46,
            "num_attention_heads": 96,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "n_routed_experts": 128,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
        },
        tensors=lambda spec: experts.shared_expert("mlp.shared_experts"),
        left=[decoder.LEFT_IN_HF],
    ),
    gguf=Binding(
        "glm4moe",
        decoder.GGUF_PREDICTION_LAYERS,
        *deepseek.gguf_experts(usual_gating=2),
        _qk_norm(implied("blk.0.attn_q_norm.weight")),
        tensors=lambda spec: [Row("blk.{i}.post_attention_norm.weight", MLP_NORM)],
        left=[decoder.LEFT_IN_GGUF],
    ),
)
