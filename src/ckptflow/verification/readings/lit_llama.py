"""lit-llama, whose code fixes eps, the RoPE base and the shape of the MLP."""

from functools import partial

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.settings import Overrides
from ckptflow.verification.readings.base import (
    Opened,
    Opening,
    Reading,
    in_layers,
    renamed,
    required,
    under_prefix,
    with_unpaired_rope,
)
from ckptflow.verification.readings.litgpt import with_qkv_apart
from ckptflow.verification.weight import Weights

_LAYER = {
    "rms_1.scale": "input_layernorm.weight",
    "attn.c_attn": "self_attn.qkv",
    "attn.c_proj": "self_attn.o_proj",
    "rms_2.scale": "post_attention_layernorm.weight",
    "mlp.c_fc1": "mlp.gate_proj",
    "mlp.c_fc2": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}
_NAMES = in_layers("transformer.h", _LAYER) | {
    "transformer.wte": "model.embed_tokens",
    "transformer.ln_f.scale": "model.norm.weight",
    "lm_head": "lm_head",
}


def _read(facts: Overrides, weights: Weights) -> Reading:
    assert facts.heads
    vocab, width = required(weights, "transformer.wte.weight").shape
    config = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": -(-int(2 * 4 * width / 3) // 256) * 256,
        "num_hidden_layers": sum(name.endswith("rms_1.scale") for name in weights),
        "num_attention_heads": facts.heads,
        "max_position_embeddings": facts.context,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    }
    weights = with_qkv_apart(renamed(weights, _NAMES), width, width)
    return Reading(config, with_unpaired_rope(weights, width // facts.heads))


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    weights = opening.files.state_dict(checkpoint.weights.values())
    return Opened(
        under_prefix(weights, "transformer.") if opening.is_source else weights, partial(_read, opening.facts)
    )
