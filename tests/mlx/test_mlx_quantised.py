"""`4bit`, `6bit` and `8bit`, against `mlx_lm.convert`, which calls `mlx.core.quantize`."""

import json
import os
import shlex
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.mlx import MODELS, case, error_of, mlx_logits
from support.models import SMOLLM2, hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors, real_folder, roomy_path  # noqa: F401

import ckptflow
from ckptflow import RefusalError

mlx_lm = pytest.importorskip("mlx_lm", reason="MLX has no wheel for this platform")

# Three and four have no common factor, so every pair occurs.
CASES = list(map(case, MODELS, cycle((4, 6, 8)), cycle(("bfloat16", "float16", "float32", "bfloat16"))))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("name", "bits", "dtype"), CASES)
def test_the_tensors_are_those_that_mlx_lm_makes(name, bits, dtype, saved, tmp_path):
    source = saved(name, dtype)
    result = convert(source, "mlx", tmp_path / "quantised", dtype=f"{bits}bit").folder
    floats = convert(source, "mlx", tmp_path / "floats", dtype=dtype, verify="none").folder
    mlx_lm.convert(str(floats), tmp_path / "mlx-lm", quantize=True, q_bits=bits)
    assert_same_bits(hf_tensors(result), hf_tensors(tmp_path / "mlx-lm"))
    assert config_of(result)["quantization"] == config_of(tmp_path / "mlx-lm")["quantization"]


def test_awkward_groups_are_quantised_as_mlx_does_it(tmp_path):
    source = save_tiny(tmp_path / "source", **MODELS["llama"].settings)
    tensors = load_file(source / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[0], head[1], head[2], head[3], head[4] = 0, 0.25, head[2].abs(), -head[3].abs(), head[4] * 1e-9
    head[5], head[6], head[7, ::64] = head[5].sign(), head[6] + 50, 1e4
    save_file(tensors, source / "model.safetensors")
    for bits in (4, 6, 8):
        result = convert(source, "mlx", tmp_path / f"{bits}bit", dtype=f"{bits}bit", verify="tensors").folder
        mlx_lm.convert(str(source), tmp_path / f"mlx-lm-{bits}", quantize=True, q_bits=bits)
        assert_same_bits(hf_tensors(result), hf_tensors(tmp_path / f"mlx-lm-{bits}"))


@pytest.mark.parametrize("name", ["granitemoe", "gpt2", "qwen3_5_text"])
def test_a_result_in_shards_is_a_source_that_computes_as_in_mlx_lm(name, saved, tmp_path):
    result = convert(saved(name), "mlx", tmp_path / "mlx", dtype="4bit", max_shard_size="300kB").folder
    index = json.loads((result / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == hf_tensors(result).keys()
    back = convert(result, "hf", tmp_path / "hf").folder
    assert "quantization" not in config_of(back)
    assert error_of(hf_logits(back), mlx_logits(result)) < MODELS[name].error


@pytest.mark.parametrize(("name", "bits", "group"), [("qwen3_5_text", 4, 64), ("granitemoe", 3, 32)])
def test_mlx_lms_own_folder_is_verified_against_its_source(name, bits, group, saved, tmp_path):
    floats = convert(saved(name, "bfloat16"), "mlx", tmp_path / "floats", dtype="bfloat16", verify="none").folder
    mlx_lm.convert(str(floats), tmp_path / "mlx-lm", quantize=True, q_bits=bits, q_group_size=group)
    record = ckptflow.verify(saved(name, "bfloat16"), tmp_path / "mlx-lm", threads=1)
    assert record.passed, record.verdict
    other = save_tiny(tmp_path / "other", name, torch.bfloat16, seed=1, **MODELS[name].settings)
    assert not ckptflow.verify(other, tmp_path / "mlx-lm", threads=1).passed


def test_rows_that_fill_no_whole_groups_stay_in_floats(tmp_path):
    source = save_tiny(tmp_path / "source", **MODELS["llama"].settings | {"intermediate_size": 160})
    result = convert(source, "mlx", tmp_path / "mlx", dtype="8bit")
    assert any(note.startswith("2 of 16 matrices stay in float32") for note in result.manifest.notes)
    assert error_of(mlx_logits(result.folder), hf_logits(source)) < 0.1
    with pytest.raises(RefusalError, match="no matrix can be 4bit"):
        convert(save_tiny(tmp_path / "narrow"), "mlx", tmp_path / "refused", dtype="4bit")


@pytest.mark.slow
def test_smollm2_in_4bit_answers_by_the_usage_line(roomy_path):  # noqa: F811
    result = ckptflow.convert(real_folder(SMOLLM2), "mlx", roomy_path / "smol lm", dtype="4bit")
    program, *arguments = shlex.split(result.usage)
    command = [Path(sys.executable).with_name(program), *arguments]
    run = subprocess.run(command, env=os.environ | {"MLX_DISABLE_COMPILE": "1"}, capture_output=True, text=True)
    assert "Paris" in run.stdout, run.stdout + run.stderr
