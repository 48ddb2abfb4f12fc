"""MLX's affine levels and FP8: the libraries' own bytes, written as several entries, and checked bit for bit."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptflow.containers.safetensors import read_tensors
from ckptflow.containers.stored import as_matrix
from ckptflow.encodings.entries import SCALED
from ckptflow.engine import assembly, run
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.view import whole
from ckptflow.records.settings import Target
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.quantised import count_wrong, joined
from ckptflow.verification.weight import Weight

ANSWERS = load_file(Path(__file__).with_name("scaled.safetensors"))
SHAPE = (3, 4, 128)  # as experts
FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel", "dynamic": False}
        }
    },
}
encodings = pytest.mark.parametrize("encoding", SCALED)


def config_of(encoding):
    if encoding == "fp8":
        return {"quantization_config": FP8_CONFIG}
    return {"quantization": {"group_size": 64, "bits": int(encoding[0]), "mode": "affine"}}


def written(folder, encoding, dtype):
    """The values, and the file's entries: two quantised tensors around a plain one."""
    values = ANSWERS["rows"].to(getattr(torch, dtype)).reshape(SHAPE)
    save_file({"w": values}, folder / "source")
    view = whole("w", SHAPE)
    first, last = (Planned(f"{name}.weight", encoding, view, scale_dtype=dtype) for name in "ac")
    file = WeightFile("result", "safetensors", [first, Planned("b.weight", dtype, view), last])
    run.run(Plan(Target("hf"), [file]), read_tensors(folder / "source"), folder, 3, lambda size: None)
    return values, load_file(folder / "result")


def as_weights(entries):
    def weight(tensor):
        matrix = tensor.reshape(as_matrix(tensor.shape))
        return Weight(tuple(tensor.shape), str(tensor.dtype)[6:], lambda rows: matrix[rows.start : rows.stop])

    return {name: weight(tensor) for name, tensor in entries.items()}


def wrong(values, entries, encoding):
    stored = joined(as_weights(entries), config_of(encoding))["a.weight"]
    return count_wrong(values.flatten(0, 1), stored, range(12), foreign=False)


@encodings
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_entries_hold_the_librarys_bytes_and_pass(tmp_path, monkeypatch, encoding, dtype):
    monkeypatch.setattr(assembly, "CHUNK_VALUES", 256)
    monkeypatch.setattr(run, "SPOOL_BYTES", 10)
    values, entries = written(tmp_path, encoding, dtype)
    for module in "ac":
        for n, part in enumerate(["weight", "weight_scale"] if encoding == "fp8" else ["weight", "scales", "biases"]):
            found = entries[f"{module}.{part}"].view(torch.uint8).flatten(0, 1)
            assert torch.equal(found, ANSWERS[f"{dtype}.{encoding}.{n}"]), part
    assert torch.equal(entries["b.weight"], values)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["result", "source"]

    weights = joined(as_weights(entries), config_of(encoding))
    assert {name: (w.dtype, w.shape) for name, w in weights.items()} == {
        f"{module}.weight": (dtype if module == "b" else encoding, SHAPE) for module in "abc"
    }
    assert wrong(values, entries, encoding) == 0
    error = (weights["a.weight"].read()[0] - values[0]).norm() / values[0].float().norm()
    assert 0 < error < {"4bit": 0.12, "6bit": 0.03, "8bit": 0.012, "fp8": 0.035}[encoding]


@encodings
def test_a_flipped_bit_in_any_entry_and_another_packing_order_fail(tmp_path, encoding):
    values, entries = written(tmp_path, encoding, "bfloat16")
    for name in [name for name in entries if name.startswith("a.")]:
        for place, bit in np.ndindex(2, 8):
            changed = entries[name].clone()
            changed.view(torch.uint8).view(-1)[place] ^= 1 << bit
            assert wrong(values, entries | {name: changed}, encoding), (name, place, bit)
    words = entries["a.weight"]
    big_endian = words.view(torch.uint8).view(-1, 4).flip(1).view(*SHAPE[:2], -1).view(words.dtype)
    assert wrong(values, entries | {"a.weight": big_endian}, encoding)


@pytest.mark.parametrize(
    ("encoding", "config"),
    [
        ("4bit", {}),
        ("4bit", config_of("8bit")),
        ("4bit", {"quantization": {"group_size": 32, "bits": 4}}),
        ("4bit", {"quantization": {"group_size": 64, "bits": 4, "a": False}}),
        ("4bit", {"quantization": {"group_size": 64, "bits": 4, "mode": "mxfp4"}}),
        ("fp8", {}),
        ("fp8", {"quantization_config": FP8_CONFIG | {"quantization_status": "frozen"}}),
        ("fp8", {"quantization_config": FP8_CONFIG | {"ignore": ["re:[ab]"]}}),
    ],
)
def test_a_config_that_does_not_describe_the_entries_fails(tmp_path, encoding, config):
    with pytest.raises(MismatchError):
        joined(as_weights(written(tmp_path, encoding, "bfloat16")[1]), config)
