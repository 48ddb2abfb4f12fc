"""A valid file with one fault gives a right result or our own error.

Only a zip has checksums. Elsewhere a fault can make another valid file, and then the right result is what the
container's own library reads from it.
"""

import argparse
import shutil
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.models import GOLDEN

import ckptflow
from ckptflow.containers import gguf as our_gguf
from ckptflow.errors import CkptflowError

VALUES = torch.arange(1.0, 13.0)
TENSORS = {"wte": VALUES.view(3, 4), "ln": VALUES[2:5].half(), "head": (VALUES + 1).view(2, 6)}
EXTREMES = [bytes(8), b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x01", b"0", b"9", b"-1"]
faults = st.tuples(
    st.sampled_from(["overwrite", "overwrite", "flip", "flip", "insert", "delete", "cut"]),
    st.randoms(use_true_random=True),  # for an even spread over the file; hypothesis seeds it
    st.binary(min_size=1, max_size=4) | st.sampled_from(EXTREMES),
)


def mutated(data, fault, within=None):
    kind, rng, noise = fault
    at = rng.randrange(within or len(data))
    middle, skipped = {
        "overwrite": (noise, len(noise)),
        "flip": (bytes([data[at] ^ 1 << rng.randrange(8)]), 1),
        "insert": (noise, 0),
        "delete": (b"", len(noise)),
        "cut": (b"", len(data)),
    }[kind]
    return data[:at] + middle + data[at + skipped :]


def save_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.0])
    for name, tensor in TENSORS.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_gguf(path):
    tensors = {found.name: (found, torch.from_numpy(np.array(found.data))) for found in gguf.GGUFReader(path).tensors}
    return {
        name: t.view(torch.bfloat16) if found.tensor_type.name == "BF16" else t for name, (found, t) in tensors.items()
    }


def load_legacy(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        root = torch.load(path, weights_only=True)
    return next(value for value in root.values() if isinstance(value, dict))


CHECKPOINT = {"model": TENSORS | {"view": VALUES.view(3, 4).t()}, "args": argparse.Namespace(lr=0.1)}
CONTAINERS = {
    "safetensors": (lambda path: save_file(TENSORS, path, {"format": "pt"}), (), load_file),
    "torch-zip": (lambda path: torch.save(CHECKPOINT, path), (), None),
    "torch-legacy": (lambda path: torch.save(CHECKPOINT, path, _use_new_zipfile_serialization=False), (), load_legacy),
    "gguf": (save_gguf, (our_gguf.read_tensors,), load_gguf),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_mutated_container(tmp_path, contents, container):
    save, reader, library = CONTAINERS[container]
    save(clean := tmp_path / "clean")
    expected = contents(clean, *reader)

    @settings(max_examples=300)
    @given(faults)
    def check(fault):
        (path := tmp_path / f"mutated-{fault[1].random()}").write_bytes(mutated(clean.read_bytes(), fault))
        try:
            found = contents(path, *reader)
        except CkptflowError as error:
            assert str(path) in str(error)
        else:
            assert found == expected or (library and found == contents(library(path)))

    check()


def test_a_mutated_llmc_header(tmp_path):
    clean = (GOLDEN / "llmc/gpt2_bf16.bin").read_bytes()

    @given(faults)
    def check(fault):
        (tmp_path / "in.bin").write_bytes(data := mutated(clean, fault, within=36))
        with suppress(CkptflowError):
            ckptflow.convert(tmp_path / "in.bin", "llmc", tmp_path / "out", verify="none", threads=1)
            found, (vocab, width) = (tmp_path / "out/model.bin").read_bytes(), struct.unpack_from("<i8xi", data, 12)
            # Only the head count and the unpadded vocabulary leave the file's length as it is.
            assert (found[:28], len(data)) == (data[:28], len(clean))
            assert found[1024:].startswith(clean[1024:][: 2 * vocab * width])
            assert found.endswith(clean[1024 + 2 * 384 * width :])

    check()


@pytest.mark.parametrize("format", ["hf", "gguf", "litgpt", "meta"])
def test_inspecting_a_model_with_any_file_mutated(tmp_path, format):
    folder = ckptflow.convert(GOLDEN / "llama/hf", format, tmp_path / "clean", verify="none").folder
    overrides = {"context": 2048}
    expected = sum(ckptflow.inspect(folder, overrides=overrides).parameters.values())
    names = sorted(path.name for path in folder.iterdir() if path.name != "manifest.json")

    @settings(max_examples=40)
    @given(st.sampled_from(names), faults)
    def check(name, fault):
        copy, data = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True), (folder / name).read_bytes()
        (copy / name).write_bytes(mutated(data, fault, within=min(len(data), 9000)))
        with suppress(CkptflowError):
            assert sum(ckptflow.inspect(copy, overrides=overrides).parameters.values()) == expected

    check()
