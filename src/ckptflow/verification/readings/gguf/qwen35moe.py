"""llama.cpp's `qwen35moe`: `qwen35` with the experts of `qwen3next`."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.model import GgufModel
from ckptflow.verification.readings.gguf.qwen2moe import MIXTURE, with_shared_expert
from ckptflow.verification.readings.gguf.qwen35 import LAYER, read_hybrid


def read(model: GgufModel) -> Reading:
    config = read_hybrid(model, "qwen3_5_moe_text") | with_shared_expert(model, normalises=True)
    model.fuse_experts(may_be_fused=True)
    return Reading(config, model.renamed(LAYER | MIXTURE))
