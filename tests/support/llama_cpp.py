"""Logits from llama.cpp itself."""

import os
import subprocess

import gguf
import tokenizers
import torch
from support.models import load_hf
from support.programs import require

TEXT = "def f(x):\n    return x**2  # I'LL add  12 to 1234567, naïve café, 日本語のテキスト 🙂"
EXACT = ("-c", "512", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off")


def _ggml_gelu(values):
    """ggml looks the tanh form up in a float16 table, whichever form the model has."""
    return torch.nn.functional.gelu(values.half().float(), approximate="tanh").half().float()


def _transformers_logits(source, ids):
    model = load_hf(source)
    for module in model.modules():
        if "gelu" in type(module).__name__.lower():
            module.forward = _ggml_gelu
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0]


def llama_cpp_logits(result, source, start=TEXT):
    """llama.cpp's logits on our result, and transformers' on the source, once their token ids agree."""
    program, tokenizer = require("llama-results"), tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    # llama-results aborts on an odd vocabulary unless the tokens are a multiple of four.
    text = next(text for n in range(8) if len(tokenizer.encode(text := start + " a" * n + "!" * (n > 3))) % 4 == 0)
    answer_path = result.with_name(f"{result.name}.answer.gguf")
    command = [program, "-m", result / "model.gguf", "-p", text, "-o", answer_path, *EXACT]
    no_debugger = os.environ | {"GGML_NO_BACKTRACE": "1"}
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", env=no_debugger)
    assert run.returncode == 0, run.stderr[-2000:]
    answer = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(answer_path).tensors}
    ids = tokenizer.encode(text).ids
    assert answer["tokens"].tolist() == ids
    return answer["logits"].reshape(len(ids), -1), _transformers_logits(source, ids)
