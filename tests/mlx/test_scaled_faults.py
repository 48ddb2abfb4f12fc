"""Faults planted in the encoders and the plans of `mlx` and `fp8`. Verification must fail, and say where."""

import json

import numpy as np
import pytest
from msgspec.structs import replace
from support.routes import convert, index_of

from ckptflow import VerificationError
from ckptflow.encodings import affine, fp8
from ckptflow.plan.view import shift
from ckptflow.records.settings import Target
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save
from ckptflow.stages.verify import verify


def one_bit_off(array):
    changed = array.copy()
    changed.reshape(-1).view(np.uint8)[0] ^= 1
    return changed


ENCODER_FAULTS = {
    "high nibble first": ("4bit", lambda levels, scales, biases: (levels << 4 | levels >> 4, scales, biases)),
    "big-endian words": ("6bit", lambda levels, scales, biases: (levels.view(np.uint32).byteswap(), scales, biases)),
    "scales and biases swapped": ("8bit", lambda levels, scales, biases: (levels, biases, scales)),
    "the neighbour's scale": ("4bit", lambda levels, scales, biases: (levels, np.roll(scales, 1), biases)),
    "a scale's last bit": ("4bit", lambda levels, scales, biases: (levels, one_bit_off(scales), biases)),
    "fp8 in big-endian words": ("fp8", lambda codes, scales: (codes.view(np.uint32).byteswap(), scales)),
    "fp8 with the neighbour's scale": ("fp8", lambda codes, scales: (codes, np.roll(scales, 1))),
    "fp8 with a scale's last bit": ("fp8", lambda codes, scales: (codes, one_bit_off(scales))),
}


@pytest.mark.parametrize(("dtype", "fault"), ENCODER_FAULTS.values(), ids=ENCODER_FAULTS)
def test_a_faulty_encoder_is_caught(dtype, fault, saved, tmp_path, monkeypatch):
    module, format = (fp8, "hf") if dtype == "fp8" else (affine, "mlx")
    encode = module.encode
    monkeypatch.setattr(module, "encode", lambda *arguments: fault(*encode(*arguments)))
    with pytest.raises(VerificationError, match=r"stored values differ from the planned ones in .*weight"):
        convert(saved("llama", "bfloat16"), format, tmp_path / "result", dtype=dtype)
    assert not (tmp_path / "result").exists()


def in_config(change):
    def fault(plan):
        change(config := json.loads(plan.files["config.json"]))
        return replace(plan, files=plan.files | {"config.json": json.dumps(config).encode()})

    return fault


def in_names(change):
    def fault(plan):
        (file,) = plan.weights
        tensors = [replace(tensor, name=change(tensor.name)) for tensor in file.tensors]
        return replace(plan, weights=[replace(file, tensors=tensors)])

    return fault


def as_transformers_5_spells_it(config):
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}


def without_shifts(plan):
    """Qwen3.5's norms as transformers holds them."""
    (file,) = plan.weights
    tensors = [replace(t, view=shift(t.view, -1)) if "input_layernorm" in t.name else t for t in file.tensors]
    return replace(plan, weights=[replace(file, tensors=tensors)])


def gate_for_up(name):
    return name.replace("gate_", "up_") if "gate_" in name else name.replace("up_", "gate_")


PLAN_FAULTS = {
    "RoPE frequencies differ": ("llama", "4bit", in_config(as_transformers_5_spells_it)),
    "lacks rope_theta": ("granite", "4bit", in_config(as_transformers_5_spells_it)),
    "sliding windows": ("gemma3_text", "4bit", in_config(lambda config: config.update(sliding_window_pattern=2))),
    "8 bits in groups of 64": ("llama", "4bit", in_config(lambda config: config["quantization"].update(bits=8))),
    "layer 0": ("qwen3_5_text", "4bit", without_shifts),
    "gate_up_proj": ("granitemoe", "4bit", in_names(gate_for_up)),
    "mlx-lm has no place for": ("gptj", "4bit", in_names(lambda name: name.replace("model.", "transformer."))),
    "does not ignore lm_head": ("qwen2", "fp8", in_config(lambda config: config["quantization_config"].pop("ignore"))),
    "ignores it": ("llama", "fp8", in_config(lambda c: c["quantization_config"]["ignore"].append("re:.*o_proj"))),
}


@pytest.mark.parametrize("message", PLAN_FAULTS)
def test_a_faulty_plan_is_caught(message, saved, tmp_path):
    name, dtype, fault = PLAN_FAULTS[message]
    index = index_of(saved(name))
    plan = fault(remap(index, Target("hf" if dtype == "fp8" else "mlx", dtype)))
    save(index, plan, tmp_path / "result")
    with pytest.raises(VerificationError, match=message):
        verify(index, plan, tmp_path / "result", "full")
