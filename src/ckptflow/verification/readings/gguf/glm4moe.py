"""llama.cpp's `glm4moe`: GLM's attention with DeepSeek's experts."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf.deepseek2 import MIXTURE, SIGMOID, mixture
from ckptflow.verification.readings.gguf.glm4 import glm_config
from ckptflow.verification.readings.gguf.model import ATTENTION, MLP, QK_NORMS, GgufModel

_LAYER = ATTENTION | QK_NORMS | MLP | MIXTURE | {"post_attention_norm": "post_attention_layernorm"}


def read(model: GgufModel) -> Reading:
    config = glm_config(model, "glm4_moe") | mixture(model, SIGMOID)
    config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in model.weights
    model.fuse_experts()
    return Reading(config, model.renamed(_LAYER))
