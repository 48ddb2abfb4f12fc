"""lit-llama, whose code fixes eps, the RoPE base and the shape of the MLP."""

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.networks.base import Given, MismatchError, Rope, Settings, plain_frequencies
from ckptflow.verification.networks.reference import LlamaReference
from ckptflow.verification.weights import Weights

_LAYER = {
    "attention norm": "h.{}.rms_1.scale",
    "qkv": "h.{}.attn.c_attn.weight",
    "out": "h.{}.attn.c_proj.weight",
    "mlp norm": "h.{}.rms_2.scale",
    "gate": "h.{}.mlp.c_fc1.weight",
    "up": "h.{}.mlp.c_fc2.weight",
    "down": "h.{}.mlp.c_proj.weight",
}


class LitLlama(LlamaReference):
    EMBEDDING, FINAL_NORM, HEAD = "wte.weight", "ln_f.scale", "lm_head.weight"
    layer, turns_neighbours = _LAYER, True

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        vocab, width = weights[self.EMBEDDING].shape
        mlp = -(-int(2 * 4 * width / 3) // 256) * 256
        if weights[_LAYER["gate"].format(0)].shape[0] != mlp:
            raise MismatchError(f"lit-llama builds an MLP of width {mlp}, and the file has another")
        self.kv_heads = given.heads
        self.settings = Settings(
            vocab=vocab,
            width=width,
            layers=sum(name.endswith("rms_1.scale") for name in weights),
            heads=given.heads,
            head_dim=width // given.heads,
            context=given.context,
            eps=1e-5,
            activation="silu",
            rope=Rope(plain_frequencies(10000, width // given.heads)),
        )


NETWORKS = {"llama": LitLlama}
