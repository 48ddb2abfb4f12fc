"""Real weights under a real imatrix: every tensor equals `llama-quantize`'s, and the storage check agrees."""

import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.ggml import llama_imatrix, llama_quantize, tensor_digests
from support.models import GPT2, SMOLLM2, edit_json
from support.routes import convert, real_folder

from ckptflow.containers.dtypes import GGUF_RECIPES, IMATRIX_RECIPES

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = pytest.mark.slow


def first_layer(source, folder):
    """llama-quantize needs over twenty minutes for all the types of the whole of Granite."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = load_file(source / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name or ".layers." not in name}
    save_file(kept, folder / "model.safetensors")
    edit_json(folder / "config.json", num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module", params=[GPT2, SMOLLM2, GRANITE])
def real(request, tmp_path_factory):
    root, source = tmp_path_factory.mktemp("real"), real_folder(request.param)
    if request.param == GRANITE:
        source = first_layer(source, root / "source")
    native = convert(source, "gguf", root / "native", verify="none").folder / "model.gguf"
    llama_imatrix(native, root / "imatrix.gguf", context=256)
    yield source, root
    shutil.rmtree(root)


@pytest.mark.parametrize(
    ("dtype", "weighted"), [(dtype, False) for dtype in GGUF_RECIPES] + [(dtype, True) for dtype in IMATRIX_RECIPES]
)
def test_every_tensor_equals_llama_quantizes(real, dtype, weighted):
    source, root = real
    imatrix = root / "imatrix.gguf" if weighted else None
    result = convert(source, "gguf", root / "out", dtype=dtype, imatrix=imatrix, verify="tensors")
    expected = llama_quantize(root / "native/model.gguf", root / "expected.gguf", dtype, imatrix)
    assert tensor_digests(result.folder / "model.gguf") == tensor_digests(expected)
