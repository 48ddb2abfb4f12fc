"""The stages one at a time, and the pairs of formats that tests walk."""

import shutil

import gguf
import pytest
import torch
import yaml
from safetensors.torch import load_file

import ckptflow
from ckptflow.sources import parse_address
from ckptflow.stages.download import download
from ckptflow.stages.load import load
from ckptflow.stages.options import parse_overrides

PYTHIA, GRANITE = "EleutherAI/pythia-70m", "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope(rope_type, theta=10000.0, **parameters):
    """Settings for `tiny_model`."""
    scaling = LLAMA3_ROPE if rope_type == "llama3" else {"rope_type": rope_type}
    return {"rope_parameters": scaling | {"rope_theta": theta} | parameters}


def convert(source, to, output, **options):
    """On one thread, since tests run side by side."""
    return ckptflow.convert(source, to, output, threads=1, **options)


def index_of(source, **overrides):
    return load(download(parse_address(str(source)), identify=False), parse_overrides(overrides))


def unrecorded(format, model):
    """The overrides that reading this tiny model in this format takes."""
    keys = {"lit-llama": ("heads", "context"), "meta": ("context", "rope_factor")}.get(format, ())
    return {key: value for key in keys if (value := getattr(model.facts, key))}


def hf_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().contiguous().view(torch.uint8) for t in (found[name], tensor))), name


def paired(matrix, heads):
    """From transformers' order of Q or K rows to the one in which RoPE turns neighbours."""
    return matrix.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def edit_yaml(path, **fields):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | fields))


def rewrite_torch(path, change):
    """`change` takes the state dict and returns a new one."""
    torch.save(change(torch.load(path, weights_only=True)), path)


def rewrite_gguf(path, keys):
    """Through the `gguf` package, with these keys set."""
    reader = gguf.GGUFReader(path.rename(path.with_suffix(".old")))
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key not in ("general.architecture", *keys) and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def real_folder(repo):
    """The files that a conversion of this Hub model reads, from the cache."""
    return download(parse_address(f"hf://{repo}"), identify=False).checkpoint.place


@pytest.fixture
def roomy_path(tmp_path):
    """For results of real size, which pytest would keep for three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)
