"""Writes a checkpoint of random weights at a real model's shapes: `python -m benchmarks.generate NAME FOLDER`."""

import json
import shutil
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARD_BYTES = 2 * 10**9


class Recipe(NamedTuple):
    model_type: str
    config: dict[str, Any]
    dtype: torch.dtype
    suffix: str = "safetensors"
    tokenizer: str = SMOLLM2


def _llama(width: int, layers: int, mlp: int, vocab: int = 49152, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": mlp, "vocab_size": vocab}
    return sizes | {"num_attention_heads": width // 128, "rms_norm_eps": 1e-5} | more


_EXPERTS = {"num_experts": 20, "num_experts_per_tok": 4, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GEMMA_1B = {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
RECIPES = {
    "llama": Recipe("llama", _llama(2048, 22, 5632), torch.bfloat16),
    "llama-bin": Recipe("llama", _llama(2048, 22, 5632), torch.float16, "bin"),
    "llama1-bin": Recipe("llama", _llama(2048, 22, 5632, rms_norm_eps=1e-6), torch.float16, "bin"),
    "codegen-bin": Recipe("codegen", {"n_embd": 2048, "n_layer": 22, "vocab_size": 51200}, torch.float16, "bin", GPT2),
    "gpt2": Recipe("gpt2", {"n_embd": 2048, "n_layer": 24, "n_head": 16}, torch.bfloat16, tokenizer=GPT2),
    "llama-7b": Recipe("llama", _llama(4096, 32, 11008), torch.float16, "bin"),
    "wide-2": Recipe("llama", _llama(4096, 2, 14336, 128256, num_key_value_heads=8), torch.bfloat16),
    "experts": Recipe("qwen3_moe", _llama(2048, 10, 5632, **_EXPERTS), torch.bfloat16),
    "wide-vocabulary": Recipe("gemma3_text", _llama(1152, 26, 6912, 262144, **_GEMMA_1B), torch.bfloat16),
    # Not used for tuning.
    "qwen3": Recipe(
        "qwen3", _llama(2560, 9, 9728, 151936, num_key_value_heads=4, tie_word_embeddings=True), torch.bfloat16
    ),
    "gpt2-large": Recipe("gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20}, torch.float32, tokenizer=GPT2),
}


def _as_published(model: torch.nn.Module) -> Iterator[tuple[str, torch.Size]]:
    """Experts are fused in memory, and apart in the files."""
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            yield name, parameter.shape
            continue
        owner, _, fused = name.rpartition(".")
        parts, (experts, rows, columns) = fused.removesuffix("_proj").split("_"), parameter.shape
        for expert, part in product(range(experts), parts):
            yield f"{owner}.{expert}.{part}_proj.weight", torch.Size((rows // len(parts), columns))


def generate(recipe: Recipe, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(recipe.model_type, **recipe.config, dtype=recipe.dtype)
    with torch.device("meta"):
        shapes = dict(_as_published(transformers.AutoModelForCausalLM.from_config(config)))
    config.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(recipe.tokenizer, name), folder / name)

    torch.manual_seed(0)
    noise = (0.02 * torch.randn(10_000_019)).to(recipe.dtype)  # a prime, so that no two rows are alike
    stem, total, shards = "model" if recipe.suffix == "safetensors" else "pytorch_model", 0, {}
    for name, shape in shapes.items():
        shards.setdefault(f"{stem}-{total // SHARD_BYTES:05}.{recipe.suffix}", []).append(name)
        total += shape.numel() * recipe.dtype.itemsize
    start = 0
    for file, names in shards.items():
        tensors = {}
        for name in names:
            shape, start = shapes[name], (start + 1_000_003) % len(noise)
            values = noise.repeat(2 + shape.numel() // len(noise))[start : start + shape.numel()].view(shape)
            tensors[name] = values + (len(shape) == 1 and name.endswith("weight"))
        if recipe.suffix == "bin":
            torch.save(tensors, folder / file)
        else:
            save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in shards.items() for name in names}}
    (folder / f"{stem}.{recipe.suffix}.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    generate(RECIPES[sys.argv[1]], Path(sys.argv[2]))
