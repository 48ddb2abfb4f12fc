"""Tiny models made and run by transformers. No two sizes coincide, and every weight matters to the logits."""

import json
from pathlib import Path

import torch
import transformers
from support.tokenizers import write_byte_bpe

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "examples/golden"
GPT2, DISTILGPT2, SMOLLM2 = "openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

_LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 200,
    "rms_norm_eps": 1e-5,
}
_GPT = {"n_embd": 96, "n_layer": 2, "n_head": 8, "n_positions": 200}
SIZES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": None},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 8},
    "codegen": _GPT | {"rotary_dim": 8},
}


def tiny_model(model_type="llama", seed=0, vocab_size=301, **settings):
    ids = {"vocab_size": vocab_size, "bos_token_id": vocab_size - 2, "eos_token_id": vocab_size - 1}
    config = transformers.AutoConfig.for_model(model_type, **SIZES.get(model_type, _LLAMA) | ids | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(1.0 if is_norm else 0.0, 0.1, generator=generator)
    return model


def save_tiny(folder, model_type="llama", dtype=torch.float32, tokenizer=True, **settings):
    """A Hugging Face folder with safetensors and a byte-level BPE tokenizer."""
    model = tiny_model(model_type, **settings).to(dtype)
    model.save_pretrained(folder)
    if tokenizer:
        write_byte_bpe(folder, model.config.vocab_size)
    return folder


def load_hf(folder):
    """In float32, insisting that every key fits."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def hf_logits(folder, tokens=range(3, 300, 7)):
    with torch.no_grad():
        return load_hf(folder)(torch.as_tensor(tokens)[None]).logits[0]


def edit_json(path, remove=(), **fields):
    document = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(document | fields))


def folder_bytes(folder, without=()):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in without)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
