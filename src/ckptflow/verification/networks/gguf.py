"""GGUF, as llama.cpp builds its `llama`, `qwen2`, `qwen3` and `gpt2` graphs."""

import re
from pathlib import Path
from typing import Any

from ckptflow.containers.gguf import read_tensors
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.gguf_reader import ReaderWithoutArrays
from ckptflow.verification.networks.base import Given, MismatchError, Network, Rope, Settings, plain_frequencies
from ckptflow.verification.networks.reference import Gpt2Reference, LlamaReference, with_biases
from ckptflow.verification.weights import Library, Weights

_SHARED = {
    "attention norm": "blk.{}.attn_norm.weight",
    "out": "blk.{}.attn_output.weight",
    "mlp norm": "blk.{}.ffn_norm.weight",
    "up": "blk.{}.ffn_up.weight",
    "down": "blk.{}.ffn_down.weight",
}
_GPT2 = _SHARED | {"qkv": "blk.{}.attn_qkv.weight"}
_LLAMA = _SHARED | {role: f"blk.{{}}.attn_{role}.weight" for role in "qkv"} | {"gate": "blk.{}.ffn_gate.weight"}
_QK_NORMS = {"q norm": "blk.{}.attn_q_norm.weight", "k norm": "blk.{}.attn_k_norm.weight"}
# The keys that these passes obey, or that llama.cpp only prints. Any other must be off.
_KNOWN = re.compile(
    r"(context|embedding|feed_forward)_length|block_count|vocab_size"
    r"|attention\.(head_count(_kv)?|(key|value)_length|layer_norm(_rms)?_epsilon|causal)"
    r"|rope\.(freq_base|dimension_count|scaling\.(type|factor|original_context_length|finetuned))"
)


def _rope(keys: dict[str, Any], weights: Weights, size: int) -> Rope:
    theta, size = keys.get("rope.freq_base", 10000.0), keys.get("rope.dimension_count", size)
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor") or 1.0
    if kind == "yarn":
        from ckptflow.verification.networks.hf import yarn

        return yarn(theta, size, factor, keys.get("rope.scaling.original_context_length", keys["context_length"]))
    frequencies = plain_frequencies(theta, size) / (factor if kind == "linear" else 1)
    return Rope(frequencies / weights["rope_freqs.weight"].read() if "rope_freqs.weight" in weights else frequencies)


class _Gguf(Network):
    ARCHITECTURES: tuple[str, ...]
    EMBEDDING, HEAD = "token_embd.weight", "output.weight"

    @classmethod
    def open(cls, checkpoint: Checkpoint, library: Library, or_ours: bool) -> Weights:
        read_tensors(path := Path(*checkpoint.weights.values()))  # for the clearer errors
        return library.gguf(path)

    def _read_settings(self, checkpoint: Checkpoint, weights: Weights) -> tuple[str, dict[str, Any]]:
        metadata = ReaderWithoutArrays(Path(*checkpoint.weights.values())).scalars()
        architecture = metadata["general.architecture"]
        if architecture not in self.ARCHITECTURES:
            raise MismatchError(f"general.architecture is {architecture}, which is not of the source's family")
        prefix = f"{architecture}."
        keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        if keys["feed_forward_length"] != weights[_SHARED["up"].format(0)].shape[0]:
            raise MismatchError("feed_forward_length does not fit the tensors")
        width, heads, is_gpt2 = keys["embedding_length"], keys["attention.head_count"], architecture == "gpt2"
        size = keys.get("attention.key_length", width // heads)
        odd = [key for key, value in keys.items() if value and not _KNOWN.fullmatch(key)]
        usual = {"attention.causal": True, "attention.value_length": size}
        if odd := odd + [key for key, value in usual.items() if keys.get(key, value) != value]:
            raise MismatchError(f"{prefix}{odd[0]} is {keys[odd[0]]}, which changes the model's function")
        self.is_tied = self.HEAD not in weights
        self.settings = Settings(
            vocab=weights[self.EMBEDDING].shape[0],
            width=width,
            layers=keys["block_count"],
            heads=heads,
            head_dim=size,
            context=keys["context_length"],
            eps=keys["attention.layer_norm_epsilon" if is_gpt2 else "attention.layer_norm_rms_epsilon"],
            activation="gelu_new" if is_gpt2 else "silu",
            rope=None if is_gpt2 else _rope(keys, weights, size),
        )
        return architecture, keys


class GgufGpt2(_Gguf, Gpt2Reference):
    ARCHITECTURES = ("gpt2",)
    POSITIONS, FINAL_NORM = "position_embd.weight", ("output_norm.weight", "output_norm.bias")
    layer = with_biases(_GPT2, *_GPT2)

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        self._read_settings(checkpoint, weights)


class GgufLlama(_Gguf, LlamaReference):
    ARCHITECTURES, FINAL_NORM = ("llama", "qwen2", "qwen3"), "output_norm.weight"

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        architecture, keys = self._read_settings(checkpoint, weights)
        biased = [role for role, name in _LLAMA.items() if name.format(0).replace(".weight", ".bias") in weights]
        self.layer = with_biases(_LLAMA, *biased) | (_QK_NORMS if architecture == "qwen3" else {})
        self.turns_neighbours = architecture == "llama"
        self.kv_heads = keys.get("attention.head_count_kv", self.settings.heads)


NETWORKS = {"llama": GgufLlama, "gpt2": GgufGpt2}
