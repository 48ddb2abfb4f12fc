"""What each of mlx-lm's model files reads of a config, from its `ModelArgs`.

A key that is not listed is not passed on, so transformers' default for it must be what mlx-lm's code does.
"""

from typing import NamedTuple

from ckptflow.verification.readings.experts import transposed_experts
from ckptflow.verification.readings.mlx import arguments, weights
from ckptflow.verification.readings.mlx.arguments import Config, Model


class Wrapper(NamedTuple):
    text_types: tuple[str, ...]  # the first, unless `text_config` names another
    defaults: Config = {}
    is_only_way: bool = False  # mlx-lm has no model file for the text model alone


def _sizes(width: int, layers: int, mlp: int, heads: int, kv_heads: int, vocab: int) -> Config:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


_SIZES = "hidden_size num_hidden_layers intermediate_size num_attention_heads rms_norm_eps vocab_size"
_GROUPED = f"{_SIZES} num_key_value_heads"
_GRANITE = (
    f"{_GROUPED} logits_scaling attention_multiplier embedding_multiplier residual_multiplier "
    "max_position_embeddings attention_bias rope_theta"
)
_QWEN_EXPERTS = "num_experts num_experts_per_tok moe_intermediate_size"
_QWEN3_MOE = (
    f"{_GROUPED} {_QWEN_EXPERTS} decoder_sparse_step mlp_only_layers head_dim rope_theta max_position_embeddings"
)
_LINEAR = {
    "linear_num_value_heads": 64,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 192,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_HYBRID = {"tie_word_embeddings": False, "attention_bias": False, "full_attention_interval": 4}
_QWEN3_5 = _sizes(4096, 32, 14336, 32, 8, 151936) | _LINEAR | _HYBRID | {"rms_norm_eps": 1e-6}
_SCALED_AND_TIED = {"rope_scaling": None, "tie_word_embeddings": True}
_PLAIN_ROPE = {"rope_theta": 1e6, "rope_traditional": False}
_HEADS = {"head_dim": None, "num_key_value_heads": None}
_BIASES = {"attention_bias": False, "mlp_bias": False}
_LLAMA_KEYS = _SCALED_AND_TIED | _HEADS | _BIASES | _PLAIN_ROPE | {"rope_theta": 1e4}
_WINDOWS = {"layer_types": None, "sliding_window": None}
_GEMMA = {"head_dim": 256, "rms_norm_eps": 1e-6, "sliding_window": 512}
_LLAMA = Model(_SIZES, _LLAMA_KEYS | _WINDOWS, arguments.llama)

MODELS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Model(f"{_SIZES} rope_parameters", _HEADS | {"tie_word_embeddings": True}, arguments.ministral3),
    "mixtral": Model(
        "",
        _sizes(4096, 32, 14336, 32, 8, 32000)
        | _PLAIN_ROPE
        | {"num_experts_per_tok": 2, "num_local_experts": 8, "rms_norm_eps": 1e-5, "tie_word_embeddings": False},
    ),
    "smollm3": Model(
        _SIZES, _LLAMA_KEYS | _WINDOWS | {"no_rope_layer_interval": 4, "no_rope_layers": None}, arguments.smollm3
    ),
    "qwen2": Model(_GROUPED, _SCALED_AND_TIED | _PLAIN_ROPE),
    "qwen3": Model(f"{_GROUPED} max_position_embeddings head_dim tie_word_embeddings", computed=arguments.qwen3),
    "qwen2_moe": Model(
        f"{_SIZES} {_QWEN_EXPERTS} shared_expert_intermediate_size", _PLAIN_ROPE | {"num_key_value_heads": None}
    ),
    "qwen3_moe": Model(f"{_QWEN3_MOE} tie_word_embeddings norm_topk_prob"),
    "qwen3_next": Model(
        f"{_QWEN3_MOE} {' '.join(_LINEAR)} shared_expert_intermediate_size partial_rotary_factor",
        _HYBRID | {"norm_topk_prob": False, "rope_scaling": None},
        arguments.qwen3_next,
        weights.qwen_hybrid,
    ),
    "qwen3_5_text": Model("head_dim", _QWEN3_5, arguments.qwen3_5, weights.qwen_hybrid),
    "qwen3_5_moe_text": Model(
        f"head_dim {_QWEN_EXPERTS} shared_expert_intermediate_size", _QWEN3_5, arguments.qwen3_5, weights.qwen_hybrid
    ),
    "olmo2": Model(_SIZES, _LLAMA_KEYS),
    "olmo3": Model(
        f"{_SIZES} max_position_embeddings sliding_window rope_theta",
        _HEADS | {"attention_bias": False, "layer_types": None, "rope_scaling": None, "tie_word_embeddings": False},
        arguments.olmo3,
    ),
    "granite": Model(f"{_GRANITE} mlp_bias", _SCALED_AND_TIED),
    "granitemoe": Model(f"{_GRANITE} num_local_experts num_experts_per_tok", _SCALED_AND_TIED),
    "gemma2": Model(
        f"{_GROUPED} head_dim",
        _PLAIN_ROPE
        | {
            "rope_theta": 1e4,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "query_pre_attn_scalar": 144,
        },
        arguments.gemma2,
    ),
    "gemma3_text": Model(
        "",
        _sizes(1152, 26, 6912, 4, 1, 262144)
        | _GEMMA
        | {
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "query_pre_attn_scalar": 256,
            "sliding_window_pattern": 6,
            "rope_scaling": None,
        },
        arguments.gemma3,
    ),
    "gemma4_text": Model(
        "",
        _sizes(1536, 35, 6144, 8, 1, 262144)
        | _GEMMA
        | dict.fromkeys(("num_global_key_value_heads", "num_experts", "top_k_experts", "moe_intermediate_size"))
        | {
            "global_head_dim": 512,
            "vocab_size_per_layer_input": 262144,
            "num_kv_shared_layers": 20,
            "hidden_size_per_layer_input": 256,
            "sliding_window_pattern": 5,
            "layer_types": None,
            "attention_k_eq_v": False,
            "final_logit_softcapping": 30.0,
            "use_double_wide_mlp": True,
            "enable_moe_block": False,
            "tie_word_embeddings": True,
        },
        arguments.gemma4,
        weights.gemma4,
    ),
    "phi3": Model(
        _SIZES,
        {
            "num_key_value_heads": None,
            "rope_theta": 1e4,
            "partial_rotary_factor": 1.0,
            "max_position_embeddings": 131072,
            "original_max_position_embeddings": 4096,
            "tie_word_embeddings": False,
        },
        arguments.phi3,
    ),
    "gpt_oss": Model(
        "",
        _sizes(2880, 36, 2880, 64, 8, 201088)
        | {
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "rms_norm_eps": 1e-5,
            "head_dim": 64,
            "sliding_window": 128,
            "rope_theta": 1.5e5,
            "rope_scaling": None,
            "layer_types": None,
        },
        arguments.gpt_oss,
        weights.gpt_oss,
    ),
    "deepseek_v3": Model(
        "n_shared_experts n_routed_experts",
        _sizes(4096, 30, 11008, 32, 32, 102400)
        | {
            "moe_intermediate_size": 1407,
            "routed_scaling_factor": 1.0,
            "kv_lora_rank": 512,
            "q_lora_rank": 1536,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "qk_nope_head_dim": 128,
            "norm_topk_prob": True,
            "n_group": 1,
            "topk_group": 1,
            "num_experts_per_tok": 1,
            "first_k_dense_replace": 0,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "rope_scaling": None,
            "attention_bias": False,
        },
        arguments.grouped_experts,
        weights.deepseek,
    ),
    "glm4": Model(f"{_GROUPED} attention_bias head_dim partial_rotary_factor rope_theta", computed=arguments.glm4),
    "glm4_moe": Model(
        f"{_GROUPED} max_position_embeddings moe_intermediate_size norm_topk_prob n_group head_dim topk_group "
        "n_shared_experts n_routed_experts routed_scaling_factor num_experts_per_tok first_k_dense_replace rope_theta "
        "use_qk_norm attention_bias partial_rotary_factor",
        computed=arguments.grouped_experts,
    ),
    "llama4_text": Model(
        f"{_GROUPED} attention_bias attention_chunk_size head_dim interleave_moe_layer_step intermediate_size_mlp "
        "max_position_embeddings num_experts_per_tok num_local_experts rope_scaling rope_theta use_qk_norm",
        {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1},
        arguments.llama4,
        transposed_experts,
    ),
    "cohere2": Model(
        "",
        _sizes(4096, 32, 14336, 32, 8, 256000)
        | {
            "head_dim": 128,
            "rope_theta": 5e4,
            "layer_norm_eps": 1e-5,
            "logit_scale": 0.0625,
            "attention_bias": False,
            "sliding_window": 4096,
            "sliding_window_pattern": 4,
        },
        arguments.cohere2,
    ),
    "lfm2": Model(
        "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads max_position_embeddings "
        "norm_eps conv_bias conv_L_cache block_dim block_multiple_of block_ffn_dim_multiplier block_auto_adjust_ff_dim",
        computed=arguments.lfm2,
        sanitised=weights.lfm2,
    ),
    "gpt2": Model("n_ctx n_embd n_head n_layer n_positions layer_norm_epsilon vocab_size", sanitised=weights.gpt2),
    "gpt_neox": Model(
        "max_position_embeddings hidden_size num_attention_heads num_hidden_layers layer_norm_eps vocab_size "
        "rotary_emb_base rotary_pct",
        {"use_parallel_residual": True},
        computed=arguments.gpt_neox,
        sanitised=weights.gpt_neox,
    ),
    "gptj": Model(
        "",
        {
            "n_embd": 4096,
            "vocab_size": 50400,
            "layer_norm_epsilon": 1e-5,
            "n_positions": 2048,
            "n_head": 16,
            "rotary_dim": 64,
            "n_layer": 28,
        },
        sanitised=weights.gptj,
    ),
}
WRAPPERS = {
    "gemma3": Wrapper(("gemma3_text",), {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}),
    "gemma4": Wrapper(("gemma4_text",)),
    "mistral3": Wrapper(("mistral", "ministral3"), {"tie_word_embeddings": False}),
    "qwen3_5": Wrapper(("qwen3_5_text",), is_only_way=True),
    "qwen3_5_moe": Wrapper(("qwen3_5_moe_text",), is_only_way=True),
    "llama4": Wrapper(("llama4_text",), is_only_way=True),
}
