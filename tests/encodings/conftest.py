import pytest
import torch
from support.ggml import write_imatrix
from support.models import save_tiny
from support.routes import convert


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A folder with a `source` wide enough for K-quants, its `native` GGUF and an imatrix that omits a tensor."""
    root = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 8, "head_dim": 32}
    save_tiny(root / "source", "llama", torch.bfloat16, num_hidden_layers=9, **sizes)
    native = convert(root / "source", "gguf", root / "native", verify="none").folder / "model.gguf"
    write_imatrix(root / "imatrix.gguf", native, without=["blk.1.ffn_up.weight"])
    return root
