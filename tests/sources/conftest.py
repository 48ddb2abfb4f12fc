import numpy as np
import pytest
from safetensors.numpy import save
from support.fake_hub import hub, waits  # noqa: F401


@pytest.fixture
def files():
    """A model folder, as far as picking its files needs one."""
    return {
        "README.md": b"---\nlicense: mit\n---\n",
        "config.json": b'{"model_type": "gpt2"}',
        "generation_config.json": b'{"eos_token_id": 1}',
        "model.safetensors": save({"wte.weight": np.zeros((2, 2), np.float32)}),
        "optimizer.pt": b"not needed",
        "pytorch_model.bin": b"not needed",
        "tokenizer.json": b"{}",
    }


@pytest.fixture
def llmc_file():
    """Makes an llm.c GPT-2 of zeros with a vocabulary of the given size."""
    return lambda size: np.pad(np.int32([20240326, 3, 8, size, 1, 1, 4, size]), (0, 248 + 4 * size + 284)).tobytes()
