"""Meta's LLaMA, with its model-parallel shards joined as the ranks would compute together."""

from pathlib import Path
from typing import Any

from ckptflow.containers.state_dict import bare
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
from ckptflow.verification.networks.reference import LlamaReference
from ckptflow.verification.weights import Library, Weights, gathered, side_by_side

_LAYER = {
    "attention norm": "layers.{}.attention_norm.weight",
    "q": "layers.{}.attention.wq.weight",
    "k": "layers.{}.attention.wk.weight",
    "v": "layers.{}.attention.wv.weight",
    "out": "layers.{}.attention.wo.weight",
    "mlp norm": "layers.{}.ffn_norm.weight",
    "gate": "layers.{}.feed_forward.w1.weight",
    "up": "layers.{}.feed_forward.w3.weight",
    "down": "layers.{}.feed_forward.w2.weight",
}


def _params(checkpoint: Checkpoint) -> dict[str, Any]:
    stated = {k: v for k, v in read_mapping(Path(checkpoint.configs["params.json"])).items() if v is not None}
    defaults = {"multiple_of": 256, "ffn_dim_multiplier": 1, "norm_eps": 1e-5, "rope_theta": 10000, "vocab_size": -1}
    return defaults | {"n_kv_heads": stated["n_heads"]} | stated


class Meta(LlamaReference):
    EMBEDDING, FINAL_NORM, HEAD = "tok_embeddings.weight", "norm.weight", "output.weight"
    layer, turns_neighbours = _LAYER, True

    @classmethod
    def open(cls, checkpoint: Checkpoint, library: Library, or_ours: bool) -> Weights:
        params, weights = _params(checkpoint), {}
        shards = [library.state_dict([path], or_ours=or_ours) for _, path in sorted(checkpoint.weights.items())]
        for name, first in shards[0].items():
            parts, module = [shard[name] for shard in shards], name.split(".")[-2]
            if module in ("wk", "wv"):  # ranks beyond the K/V heads hold repeats
                parts = parts[:: max(1, len(parts) // params["n_kv_heads"])]
            if len(first.shape) == 1 or len(parts) == 1:
                weights[bare(name)] = first
            elif module in ("wo", "w2") or (module == "tok_embeddings" and first.shape[1] < params["dim"]):
                weights[bare(name)] = side_by_side(parts)
            else:
                weights[bare(name)] = gathered([(part, range(part.shape[0])) for part in parts])
        return weights

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        params = _params(checkpoint)
        width, heads, multiple = params["dim"], params["n_heads"], params["multiple_of"]
        mlp = -(-int(params["ffn_dim_multiplier"] * int(2 * 4 * width / 3)) // multiple) * multiple
        if weights[_LAYER["gate"].format(0)].shape[0] != mlp:
            raise MismatchError(f"params.json gives an MLP of width {mlp}, and the tensors have another")
        frequencies = plain_frequencies(float(params["rope_theta"]), width // heads)
        if params.get("use_scaled_rope"):
            frequencies = llama3_frequencies(frequencies, given.rope_factor or 8, 1, 4, 8192)
        self.kv_heads = params["n_kv_heads"]
        self.settings = Settings(
            vocab=params["vocab_size"] if params["vocab_size"] > 0 else weights[self.EMBEDDING].shape[0],
            width=width,
            layers=params["n_layers"],
            heads=heads,
            head_dim=width // heads,
            context=params.get("max_seq_len", given.context),
            eps=float(params["norm_eps"]),
            activation="silu",
            rope=Rope(frequencies),
        )


NETWORKS = {"llama": Meta}
