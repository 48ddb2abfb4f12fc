"""MLX's affine levels and FP8: the libraries' own bytes, written as several entries, and checked bit for bit."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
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

NOISE = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
ROW = NOISE[:1]
ROWS = torch.cat(
    [NOISE / 50, ROW**5, ROW * 0, ROW * 0 + 0.3, ROW.abs() + 1, -ROW.abs(), ROW.round(), ROW / 1e5, ROW / 1e8]
)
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


def by_the_library(values, encoding):
    """Its entries, by the ends of their names."""
    if encoding == "fp8":
        arguments = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).weights
        scale, zero = calculate_qparams(*values.aminmax(dim=1, keepdim=True), arguments)
        return {"weight": quantize(values, scale, zero, arguments, dtype=torch.float8_e4m3fn), "weight_scale": scale}
    array = mx.array(values.float().numpy()).astype(getattr(mx, str(values.dtype)[6:]))
    entries = [torch.from_numpy(np.array(entry.view(mx.uint8))) for entry in mx.quantize(array, 64, int(encoding[0]))]
    words, scales, biases = entries
    return {
        "weight": words.view(torch.uint32),
        "scales": scales.view(values.dtype),
        "biases": biases.view(values.dtype),
    }


def written(folder, encoding, dtype):
    """The values, and the file's entries: two quantised tensors around a plain one."""
    values = ROWS.to(getattr(torch, dtype)).reshape(SHAPE)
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


def wrong(values, entries, encoding, foreign=False):
    stored = joined(as_weights(entries), config_of(encoding))["a.weight"]
    return count_wrong(values.flatten(0, -2), stored, range(values.shape[:-1].numel()), foreign=foreign)


@encodings
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_entries_hold_the_librarys_bytes_and_pass(tmp_path, monkeypatch, encoding, dtype):
    monkeypatch.setattr(assembly, "CHUNK_VALUES", 256)
    monkeypatch.setattr(run, "SPOOL_BYTES", 10)
    values, entries = written(tmp_path, encoding, dtype)
    for module in "ac":
        for part, expected in by_the_library(values.flatten(0, 1), encoding).items():
            found = entries[f"{module}.{part}"].flatten(0, 1)
            assert found.dtype == expected.dtype and torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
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


@pytest.mark.parametrize("encoding", ["2bit", "3bit", "5bit"])
def test_the_widths_that_only_mlx_writes_are_checked_too(encoding):
    entries = {f"a.{part}": entry for part, entry in by_the_library(ROWS, encoding).items()}
    assert wrong(ROWS, entries, encoding, foreign=True) == 0
    assert wrong(ROWS.roll(1, dims=1), entries, encoding, foreign=True)


def test_another_tools_file_may_break_a_tie_either_way():
    values = torch.tensor([[-8, 7, -5.5, *[0] * 61]])  # the third lies between levels 2 and 3
    entries = {f"a.{part}": entry for part, entry in by_the_library(values, "4bit").items()}
    for level, passes in (3, True), (4, False):
        entries["a.weight"].view(torch.uint8)[0, 1] = 0x80 | level
        assert wrong(values, entries, "4bit") and (wrong(values, entries, "4bit", foreign=True) == 0) == passes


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
