"""llama.cpp's `mistral3`: `llama` with more settings for yarn, and queries that grow with the position."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf import llama
from ckptflow.verification.readings.gguf.model import GgufModel


def read(model: GgufModel) -> Reading:
    model.expect("expert_count", 0)
    reading = llama.read(model)
    rope = reading.config["rope_parameters"]
    yarn = {
        "beta_fast": model.key("rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": model.key("rope.scaling.yarn_beta_slow", float, 1.0),
        "mscale": 1.0,
        "mscale_all_dim": model.key("rope.scaling.yarn_log_multiplier", float, 0.0),
    }
    if rope["rope_type"] == "yarn":
        rope |= yarn
    if growth := model.key("attention.temperature_scale", float, 0.0):
        original = model.key("rope.scaling.original_context_length", int, model.key("context_length", int))
        rope |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": original}
        reading.config["model_type"] = "ministral3"
    return reading
