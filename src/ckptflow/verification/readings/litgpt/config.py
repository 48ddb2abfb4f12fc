"""LitGPT's `Config`, with its defaults."""

from typing import Any

import msgspec

from ckptflow.records.settings import Count

CONFIG = "model_config.yaml"


class Config(msgspec.Struct):
    name: str = ""
    hf_config: dict[str, Any] = {}
    block_size: Count = 4096
    n_layer: Count = 16
    n_embd: Count = 4096
    vocab_size: Count = 50254
    padded_vocab_size: int = 0
    padding_multiple: Count = 512
    scale_embeddings: bool = False
    lm_head_bias: bool = False
    final_logit_softcapping: float | None = None

    norm_class_name: str = "LayerNorm"
    norm_eps: float = 1e-5
    norm_1: bool = True
    norm_2: bool = True
    post_attention_norm: bool = False
    post_mlp_norm: bool = False
    norm_qk: bool = False
    norm_qk_type: str = "default"
    parallel_residual: bool = True
    shared_attention_norm: bool = False

    n_head: Count = 32
    n_query_groups: int = 0
    head_size: int = 0
    bias: bool = True
    attn_bias: bool = False
    attention_scores_scalar: int = 0
    attention_logit_softcapping: float | None = None
    sliding_window_size: int = 0
    sliding_window_indices: list[int] = []
    latent_attention: dict[str, Any] = {}

    rotary_percentage: float = 0.25
    rope_base: float = 10000
    rope_condense_ratio: float = 1
    rope_adjustments: dict[str, float] = {}
    rope_interleave: bool = False
    rope_local_base_freq: float | None = None
    rope_indices: list[int] = []

    mlp_class_name: str = "GptNeoxMLP"
    intermediate_size: int = 0
    gelu_approximate: str = "none"
    moe_intermediate_size: int = 0
    n_expert: int = 0
    n_expert_per_token: int = 0
    n_expert_groups: int = 0
    n_shared_expert: int = 0
    first_k_dense_replace: int = 0
    routed_scaling_factor: float = 1

    def __post_init__(self) -> None:
        self.name = self.name or str(self.hf_config.get("name", ""))
        self.n_query_groups = self.n_query_groups or self.n_head
        self.head_size = self.head_size or self.n_embd // self.n_head
        self.intermediate_size = self.intermediate_size or 4 * self.n_embd
        multiple = self.padding_multiple
        self.padded_vocab_size = self.padded_vocab_size or -(-self.vocab_size // multiple) * multiple

    @property
    def is_sliding(self) -> list[bool]:
        """By layer."""
        return [bool(flag and self.sliding_window_size) for flag in self.sliding_window_indices or [1] * self.n_layer]

    @property
    def turned(self) -> int:
        """How much of each head RoPE turns."""
        return int(self.rotary_percentage * self.head_size)
