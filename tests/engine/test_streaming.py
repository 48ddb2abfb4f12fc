"""Chunks, threads and codecs change no byte, and memory does not grow with the model."""

import struct
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.memory import peak_mib
from support.models import folder_bytes, save_tiny

import ckptflow
from ckptflow.containers.safetensors import read_tensors
from ckptflow.engine import assembly, run
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.view import whole
from ckptflow.records.settings import Target
from ckptflow.system import machine
from ckptflow.values import reading


@pytest.mark.parametrize(
    ("model_type", "format", "dtype"),
    [
        ("llama", "lit-llama", "float16"),
        ("llama", "gguf", "q4_0"),
        ("gpt2", "gguf", "q8_0"),
        ("gpt2", "llmc", "bfloat16"),
        ("codegen", "gptj", "native"),
    ],
)
def test_small_chunks_on_many_threads_give_the_same_bytes(tmp_path, monkeypatch, model_type, format, dtype):
    source = save_tiny(tmp_path / "source", model_type)
    plain = ckptflow.convert(source, format, tmp_path / "plain", dtype=dtype, threads=1)
    monkeypatch.setattr(machine, "usable_threads", lambda granted: granted)
    monkeypatch.setattr(assembly, "CHUNK_VALUES", 400)
    monkeypatch.setattr(assembly, "TRANSPOSED_CHUNK_VALUES", 7000)
    monkeypatch.setattr(reading, "WINDOW_BYTES", 3000)
    monkeypatch.setattr(run, "QUEUED_VALUES", 200_000)
    monkeypatch.setattr(run, "COMPILE_ABOVE_VALUES", 0)
    split = ckptflow.convert(source, format, tmp_path / "split", dtype=dtype, threads=8, verify="none")
    assert folder_bytes(split.folder, ["manifest.json"]) == folder_bytes(plain.folder, ["manifest.json"])


@pytest.mark.parametrize(("dtype", "limit_mib"), [("native", 256), ("float16", 512)])
def test_an_llmc_file_above_2_gib_converts_in_little_memory(tmp_path, dtype, limit_mib):
    context, vocab, layers, width = 64, 1000, 3, 4096
    with (source := tmp_path / "big.bin").open("wb") as file:  # sparse, but for the last matrix's last value
        file.write(struct.pack("<8i", 20240326, 3, context, vocab, layers, 32, width, 1024))
        size = 1024 + 4 * ((1024 + context + 2) * width + layers * (12 * width**2 + 13 * width))
        file.seek(size - 4 * ((2 + layers) * width + 1))
        file.write(struct.pack("<f", 1.5))
        file.truncate(size)
    assert size > 2**31
    assert peak_mib(source, "hf", tmp_path / "out", dtype, "none") < limit_mib
    with safe_open(tmp_path / "out/model.safetensors", "pt") as result:
        last = result.get_slice("transformer.h.2.mlp.c_proj.weight")[-1]
        assert last[-1] == 1.5 and torch.count_nonzero(last) == 1


_ON_64_CORES = """
import sys, ckptflow
from ckptflow.engine import run
from ckptflow.system import machine
from ckptflow.containers.safetensors import read_tensors
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.view import whole
from ckptflow.records.settings import Target
machine.usable_threads, pools, make = lambda granted=None: 64, [], run.ThreadPoolExecutor
run.ThreadPoolExecutor = lambda threads: pools.append(threads) or make(threads)
ckptflow.convert(sys.argv[1], "gguf", sys.argv[2], dtype="q4_k_m", verify="none")
print(min(pools), machine.usage_so_far().peak_bytes >> 20)
"""


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])  # GPT-2's matrices are transposed
def test_quantising_uses_every_core_in_little_memory(tmp_path, model_type):
    sizes = {"llama": {"hidden_size": 3072, "intermediate_size": 8192}, "gpt2": {"n_embd": 3072}}[model_type]
    source = save_tiny(tmp_path / "source", model_type, torch.bfloat16, num_hidden_layers=1, **sizes)
    command = ["sh", "-c", '"$@"; exit $?', "-", sys.executable, "-c", _ON_64_CORES, source, tmp_path / "out"]
    threads, peak = map(int, subprocess.check_output(command).split())
    assert threads == 64 and peak < 512


def test_a_verbatim_tensor_may_hold_infinity(tmp_path):
    save_file({"mask": torch.tensor([-torch.inf, 1]).half()}, tmp_path / "source")

    def write(name, **options):
        file = WeightFile(name, "safetensors", [Planned("mask", "float16", whole("mask", (2,)), **options)])
        run.run(Plan(Target("hf"), [file]), read_tensors(tmp_path / "source"), tmp_path, 1, lambda size: None)
        return load_file(tmp_path / name)["mask"].tolist()

    assert write("copied", verbatim=True) == [-torch.inf, 1]
    with pytest.raises(ckptflow.InputError, match="mask holds NaN or infinity"):
        write("scanned")
