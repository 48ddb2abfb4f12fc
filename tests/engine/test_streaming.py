"""Chunks, threads and codecs change no byte, and memory does not grow with the model."""

import struct

import pytest
import torch
from safetensors import safe_open
from support.memory import peak_mib
from support.models import folder_bytes, save_tiny

import ckptflow
from ckptflow.engine import assembly, run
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
