"""Many shards and many tensors."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import ckptflow
from ckptflow.containers.safetensors import read_tensors


def save_shards(folder, count, size):
    """Tensor n holds n."""
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "unknown"}')
    weight_map = {}
    for shard in range(count):
        tensors = {f"experts.{n}.weight": np.float32([n]) for n in range(shard * size, (shard + 1) * size)}
        save_file(tensors, folder / (name := f"model-{shard + 1:05}-of-{count:05}.safetensors"))
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def assert_whole(folder, count):
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names = file.keys()
            assert read_tensors(path).keys() == set(names)
            found |= {name: file.get_tensor(name).item() for name in names}
    assert found == {f"experts.{n}.weight": n for n in range(count)}


def test_more_shards_than_descriptors(tmp_path):
    source, out = save_shards(tmp_path / "source", 191, 1), tmp_path / "out"
    command = [sys.executable, "-m", "ckptflow", "convert", source, "--to", "hf", "-o", out, "--max-shard-size", "4"]
    subprocess.run(["sh", "-c", 'ulimit -n 128 && exec "$@"', "-", *command], check=True)
    assert len(list(out.glob("*.safetensors"))) == 191
    assert_whole(out, 191)


@pytest.mark.slow
def test_140_000_tensors(tmp_path):
    ckptflow.convert(save_shards(tmp_path / "source", 1, 140_000), "hf", tmp_path / "out", verify="none")
    assert_whole(tmp_path / "out", 140_000)
