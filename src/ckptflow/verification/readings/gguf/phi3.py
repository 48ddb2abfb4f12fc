"""llama.cpp's `phi3`. It keeps transformers' fused matrices, and never applies a sliding window."""

from typing import Any

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import GgufModel

FUSED_MLP = {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}
_LAYER = {
    **FUSED_MLP,
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}


def _longrope(model: GgufModel) -> dict[str, Any]:
    """llama.cpp picks a table by the context that it was started with, and transformers by the input's length."""
    context, gain = model.key("context_length", int), model.key("rope.scaling.attn_factor", float, 1.0)
    tables = {length: model.weights.pop(f"rope_factors_{length}.weight", None) for length in ("short", "long")}
    if gain == 1 and not any(tables.values()):
        return {}
    original = model.key("rope.scaling.original_context_length", int, 0) or context
    ones = [1.0] * (model.key("rope.dimension_count", int, model.head_size) // 2)
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": original,
        "factor": context / max(original, 1),
        "attention_factor": gain,
        **{f"{length}_factor": table.read().tolist() if table else ones for length, table in tables.items()},
    }


def read(model: GgufModel) -> Reading:
    model.ignore("attention.sliding_window")
    model.expect_square_queries()
    config = model.llama_config("phi3", partial=True)
    if (kind := config["rope_parameters"]["rope_type"]) != "default":
        raise MismatchError(f"phi3 has {kind} RoPE scaling, which transformers' model cannot follow")
    if longrope := _longrope(model):
        config["rope_parameters"] |= longrope
        config["original_max_position_embeddings"] = longrope["original_max_position_embeddings"]
    return Reading(config, model.renamed(_LAYER))
