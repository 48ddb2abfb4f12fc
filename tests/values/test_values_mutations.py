"""Damage to what describes a checkpoint gives one of our own errors, or tensors that can be read."""

import json
import random
import zipfile
from contextlib import suppress
from math import prod

import numpy as np
import pytest
from support.training import copy_of, save_adapter, save_base

from ckptflow.containers.stored import as_matrix
from ckptflow.errors import InputError
from ckptflow.formats.hf.folder import read_source
from ckptflow.sources import parse_address
from ckptflow.stages.download import download
from ckptflow.values.reading import Reader

ODD_VALUES = [None, True, -1, 0, 3, 1 << 70, 0.5, "", "x", [], [0], [7, 7], {}, {"x": 1}]


def checkpoint_at(folder):
    return download(parse_address(str(folder))).checkpoint


def count_refused(checkpoint, path, versions):
    accepted = 0
    for content in versions:
        path.write_bytes(content)
        with suppress(InputError), np.errstate(all="ignore"):
            tensors = read_source(checkpoint).tensors.values()
            with Reader(tensors) as reader:
                for tensor in tensors:
                    if prod(tensor.shape):
                        reader.bits(tensor, *map(range, as_matrix(tensor.shape)))
            accepted += 1
    return len(versions) - accepted


def with_odd_values(document):
    if isinstance(document, dict):
        for key, value in document.items():
            yield from (document | {key: other} for other in (*ODD_VALUES, *with_odd_values(value)))


def with_changed_bytes(content, count):
    generator = random.Random(0)
    places = (generator.randrange(len(content)) for _ in range(count))
    return [content[:at] + generator.randbytes(1) + content[at + 1 :] for at in places]


@pytest.mark.parametrize("name", ["gptq", "awq", "auto-round-2bit", "compressed-tensors-int4", "bitsandbytes-nf4"])
def test_quantization_config(tmp_path, name):
    source = copy_of(f"quantised/{name}", tmp_path)
    config = json.loads((path := source / "config.json").read_text())
    versions = [
        json.dumps(config | changed).encode()
        for changed in with_odd_values({"quantization_config": config["quantization_config"]})
    ]
    assert count_refused(checkpoint_at(source), path, random.Random(0).sample(versions, min(100, len(versions))))


def test_adapter_config(tmp_path):
    save_adapter(save_base(tmp_path / "base"), tmp_path / "adapter", trainable_token_indices=[4])
    checkpoint, path = checkpoint_at(tmp_path / "adapter"), tmp_path / "adapter/adapter_config.json"
    assert count_refused(
        checkpoint, path, [json.dumps(other).encode() for other in with_odd_values(json.loads(path.read_text()))]
    )


def test_dcp_metadata(tmp_path):
    path = (source := copy_of("sharded/torchtitan", tmp_path)) / ".metadata"
    assert count_refused(checkpoint_at(source), path, with_changed_bytes(path.read_bytes(), 100))


@pytest.mark.parametrize("pattern", ["*pp_rank_0*_model_states.pt", "*pp_rank_0*_optim_states.pt"])
def test_zero_pickles(tmp_path, pattern):
    (path,) = (source := copy_of("sharded/zero3", tmp_path)).rglob(pattern)
    checkpoint, content = checkpoint_at(source), path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        (member,) = (info for info in archive.infolist() if info.filename.endswith("data.pkl"))
        data = archive.read(member)
    unchecked = content.replace(member.CRC.to_bytes(4, "little"), bytes(4))  # as torch writes it when told to
    assert count_refused(checkpoint, path, [unchecked.replace(data, other) for other in with_changed_bytes(data, 100)])
