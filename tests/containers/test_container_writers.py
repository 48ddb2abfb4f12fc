"""What our writers make, read by the libraries that own each container."""

import os
import zipfile

import gguf
import pytest
import torch
from safetensors.torch import load_file

from ckptflow.containers import gguf as our_gguf
from ckptflow.containers.registry import WRITERS, read_state_dict
from ckptflow.containers.writer import Entry

VALUES = torch.arange(30.0)
FLOATS = {"größe": VALUES.view(5, 6), "half": VALUES[:7].half(), "brain": VALUES.view(2, 3, 5).bfloat16()}
TENSORS = {"ids": torch.arange(3), "scalar": torch.tensor(2.0), "empty": torch.empty(0, 4), **FLOATS, "on": VALUES > 9}


def write(path, container, tensors, **metadata):
    entries = [Entry(name, dtype, shape) for name, (dtype, shape, _) in tensors.items()]
    with path.open("wb") as file:
        writer = WRITERS[container](file.write)
        writer.start(entries, metadata)
        for entry in entries:
            writer.begin(entry)
            writer.write(tensors[entry.name][2])
            writer.end()
        writer.finish()
    return path


def test_safetensors(tmp_path, contents):
    path = write(tmp_path / "model.safetensors", "safetensors", contents(TENSORS))
    assert contents(load_file(path)) == contents(path) == contents(TENSORS)


@pytest.mark.parametrize("mmap", [True, False])
def test_torch_zip(tmp_path, contents, mmap):
    path = write(tmp_path / "model.pth", "torch-zip", contents(TENSORS))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    assert contents(torch.load(path, weights_only=True, mmap=mmap)) == contents(path) == contents(TENSORS)
    assert {tensor.offset % 64 for tensor in read_state_dict(path).values()} == {0}


def test_torch_zip_past_4_gib(tmp_path):
    zeros, blocks = bytes(1 << 24), 257
    big, after = Entry("big", "uint8", (blocks, len(zeros))), Entry("after", "uint8", (3,))
    with (path := tmp_path / "model.pth").open("w+b") as file:
        # The zeros are left as a hole, which takes no disk.
        writer = WRITERS["torch-zip"](
            lambda data: file.seek(len(data), os.SEEK_CUR) if data is zeros else file.write(data)
        )
        writer.start([big, after], {})
        for entry, chunks in ((big, [zeros] * blocks), (after, [b"abc"])):
            writer.begin(entry)
            for chunk in chunks:
                writer.write(chunk)
            writer.end()
        writer.finish()
        file.flush()
        loaded = torch.load(path, weights_only=True, mmap=True)
        assert (loaded["big"].shape, loaded["big"][-1, -1], loaded["after"].tolist()) == (big.shape, 0, list(b"abc"))
        with zipfile.ZipFile(path) as archive:
            assert (archive.getinfo("archive/data/0").file_size, archive.read("archive/data/1")) == (big.size, b"abc")
        file.seek(read_state_dict(path)["after"].offset)
        assert file.read(3) == b"abc"


def test_gguf(tmp_path, contents):
    metadata = {"general.architecture": "llama", "count": 3, "real": 0.5, "flag": True, "words": ["é", ""]}
    reader = gguf.GGUFReader(path := write(tmp_path / "model.gguf", "gguf", contents(FLOATS), **metadata))
    assert {key: reader.fields[key].contents() for key in metadata} == our_gguf.read_metadata(path) == metadata
    found = {tensor.name: (tuple(tensor.shape[::-1]), tensor.data.tobytes()) for tensor in reader.tensors}
    assert found == {name: (shape, data) for name, (_, shape, data) in contents(FLOATS).items()}
    assert contents(path, our_gguf.read_tensors) == contents(FLOATS)
