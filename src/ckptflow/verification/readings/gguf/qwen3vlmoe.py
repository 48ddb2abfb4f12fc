"""llama.cpp's `qwen3vlmoe`, which is `qwen3moe` as long as it is given only text."""

from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf import qwen3moe
from ckptflow.verification.readings.gguf.model import GgufModel
from ckptflow.verification.readings.gguf.qwen3vl import leave_out_vision


def read(model: GgufModel) -> Reading:
    leave_out_vision(model)
    return qwen3moe.read(model)
