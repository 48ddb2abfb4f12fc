"""Each architecture's mix equals `llama-quantize`'s, under the imatrix that llama.cpp computes for it.

The rows of tiny models are short, so each K-quant shows as its own fallback type.
"""

import pytest
import torch
from support.architectures import rows
from support.ggml import llama_imatrix, llama_quantize, tensor_digests
from support.models import save_tiny
from support.routes import convert

ROWS = {row.model_type: row for row in reversed(rows().values())}  # the first of each
WIDER = {
    "gemma4_text": {"hidden_size_per_layer_input": 32}
}  # llama-quantize gives up on a head that 32 does not divide


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_every_tensor_equals_llama_quantizes(tmp_path, name):
    settings = ROWS[name].settings | WIDER.get(name, {})
    source = save_tiny(tmp_path / "source", name, torch.bfloat16, **settings)
    native = convert(source, "gguf", tmp_path / "native", verify="none").folder / "model.gguf"
    imatrix = llama_imatrix(native, tmp_path / "imatrix.gguf", context=32)
    result = convert(source, "gguf", tmp_path / "out", dtype="q4_k_m", imatrix=imatrix, verify="tensors")
    expected = llama_quantize(native, tmp_path / "expected.gguf", "q4_k_m", imatrix)
    assert tensor_digests(result.folder / "model.gguf") == tensor_digests(expected)
