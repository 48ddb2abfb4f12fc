"""LitGPT, with the defaults of its `Config`."""

from pathlib import Path
from typing import Any

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping
from ckptflow.verification.networks.base import (
    Given,
    MismatchError,
    Rope,
    Settings,
    llama3_frequencies,
    plain_frequencies,
)
from ckptflow.verification.networks.reference import LlamaReference, with_biases
from ckptflow.verification.weights import Library, Weights, gathered

_LAYER = {
    "attention norm": "h.{}.norm_1.weight",
    "qkv": "h.{}.attn.qkv.weight",
    "out": "h.{}.attn.proj.weight",
    "mlp norm": "h.{}.norm_2.weight",
    "gate": "h.{}.mlp.fc_1.weight",
    "up": "h.{}.mlp.fc_2.weight",
    "down": "h.{}.mlp.proj.weight",
}
_QK_NORMS = {"q norm": "h.{}.attn.norm_q.weight", "k norm": "h.{}.attn.norm_k.weight"}
_DEFAULTS = {
    "name": "",
    "block_size": 4096,
    "n_layer": 16,
    "n_embd": 4096,
    "n_head": 32,
    "vocab_size": 50254,
    "padding_multiple": 512,
    "norm_eps": 1e-5,
    "bias": True,
    "rope_base": 10000,
    "rope_condense_ratio": 1,
    "rotary_percentage": 0.25,
    "parallel_residual": True,
    "norm_class_name": "LayerNorm",
    "mlp_class_name": "GptNeoxMLP",
}
_NOT_IN_A_LLAMA = (
    "parallel_residual shared_attention_norm post_attention_norm post_mlp_norm attention_scores_scalar rope_interleave "
    "attention_logit_softcapping final_logit_softcapping scale_embeddings lm_head_bias rope_local_base_freq n_expert "
    "rope_indices latent_attention"
)
_IN_EVERY_LLAMA = {"norm_class_name": "RMSNorm", "norm_1": True, "norm_2": True, "norm_qk_type": "default"}


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    config: dict[str, Any] = _DEFAULTS | read_mapping(Path(checkpoint.configs["model_config.yaml"]))
    config["n_query_groups"] = config.get("n_query_groups") or config["n_head"]
    config["head_size"] = config.get("head_size") or config["n_embd"] // config["n_head"]
    return config


def _rope(config: dict[str, Any]) -> Rope:
    size, adjust = int(config["rotary_percentage"] * config["head_size"]), config.get("rope_adjustments") or {}
    frequencies = plain_frequencies(float(config["rope_base"]), size)
    if "beta_fast" in adjust or "beta_slow" in adjust:
        raise MismatchError("LitGPT's yarn is not the yarn of any other format")
    if "low_freq_factor" in adjust:
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len")
        frequencies = llama3_frequencies(frequencies, *(adjust[key] for key in keys))
    else:
        frequencies = frequencies / adjust.get("factor", 1)
    return Rope(frequencies / config["rope_condense_ratio"])


class LitGpt(LlamaReference):
    EMBEDDING, FINAL_NORM, HEAD = "wte.weight", "ln_f.weight", "lm_head.weight"
    turns_neighbours = False

    @classmethod
    def open(cls, checkpoint: Checkpoint, library: Library, or_ours: bool) -> Weights:
        """As LitGPT does on loading, regroups the older `attn.attn`, which holds Q, K and V group by group."""
        weights, config = super().open(checkpoint, library, or_ours), _config(checkpoint)
        size = config["head_size"]
        queries = config["n_head"] // config["n_query_groups"] * size
        for name in [name for name in weights if ".attn.attn." in name]:
            old = weights.pop(name)
            groups = range(0, old.shape[0], queries + 2 * size)
            spans = ((0, queries), (queries, queries + size), (queries + size, queries + 2 * size))
            parts = [(old, range(top + start, top + stop)) for start, stop in spans for top in groups]
            weights[name.replace("attn.attn", "attn.qkv")] = gathered(parts)
        return weights

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        config = _config(checkpoint)
        odd = [key for key in _NOT_IN_A_LLAMA.split() if config.get(key)]
        odd += [key for key, value in _IN_EVERY_LLAMA.items() if config.get(key, value) != value]
        if odd or "Gemma" in config["name"]:
            raise MismatchError(f"model_config.yaml is not a LLaMA's: see {', '.join(odd) or 'name'}")
        if config["intermediate_size"] != weights[_LAYER["gate"].format(0)].shape[0]:
            raise MismatchError("intermediate_size in model_config.yaml does not fit the tensors")
        biased = ("qkv", "out", "gate", "up", "down") if config["bias"] else ("qkv",) if config.get("attn_bias") else ()
        self.layer = with_biases(_LAYER, *biased) | (_QK_NORMS if config.get("norm_qk") else {})
        self.kv_heads = config["n_query_groups"]
        window, multiple = config.get("sliding_window_size"), config["padding_multiple"]
        flags = config.get("sliding_window_indices") or [1] * config["n_layer"]
        self.settings = Settings(
            vocab=config.get("padded_vocab_size") or -(-config["vocab_size"] // multiple) * multiple,
            width=config["n_embd"],
            layers=config["n_layer"],
            heads=config["n_head"],
            head_dim=config["head_size"],
            context=config["block_size"],
            eps=float(config["norm_eps"]),
            activation="silu" if config["mlp_class_name"] == "LLaMAMLP" else config["mlp_class_name"],
            rope=_rope(config),
            windows={layer: window for layer, flag in enumerate(flags) if flag and window},
        )


NETWORKS = {"llama": LitGpt}
