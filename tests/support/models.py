"""Tiny models made and run by transformers. No two sizes coincide, and every weight matters to the logits."""

import json
from copy import deepcopy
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


# The smallest towers that each multimodal class builds.
_VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 12, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
_PROJECTOR = {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
VISION = {
    "gemma3": _VISION,
    "gemma4": _VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
    "mistral3": _VISION | {"model_type": "pixtral", "image_size": 28, "patch_size": 14},
    "llama4": _VISION | _PROJECTOR,
    "qwen3_vl": _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
}


def _auto_class(config):
    is_multimodal = config.model_type in VISION
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def tiny_config(model_type="llama", vocab_size=301, wrapper=None, **settings):
    """With a `wrapper`, of that multimodal model with this as its text tower."""
    ids = {"vocab_size": vocab_size, "bos_token_id": vocab_size - 2, "eos_token_id": vocab_size - 1}
    sizes = SIZES.get(model_type, _LLAMA | {"pad_token_id": None})
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(sizes | ids | settings))
    if not wrapper:
        return config
    tied = getattr(config, "tie_word_embeddings", False)
    towers = {"text_config": config.to_dict(), "vision_config": dict(VISION[wrapper])}
    return transformers.AutoConfig.for_model(wrapper, **towers, tie_word_embeddings=tied)


def tiny_model(model_type="llama", seed=0, **settings):
    config = tiny_config(model_type, **settings)
    model = _auto_class(config).from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    learned = (pair for pair in model.named_buffers() if pair[0].endswith(("layer_scalar", "correction_bias")))
    with torch.no_grad():
        for name, parameter in (*model.named_parameters(), *learned):
            is_factor = parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
            parameter.normal_(1.0 if is_factor else 0.0, 0.1, generator=generator)
    return model


def save_tiny(folder, model_type="llama", dtype=torch.float32, tokenizer=True, **settings):
    """A Hugging Face folder with safetensors and a byte-level BPE tokenizer."""
    model = tiny_model(model_type, **settings).to(dtype)
    model.save_pretrained(folder)
    if tokenizer:
        write_byte_bpe(folder, model.config.get_text_config().vocab_size)
    return folder


def load_hf(folder):
    """In float32, insisting that every key fits."""
    config = transformers.AutoConfig.from_pretrained(folder)
    # Only the eager attention caps its scores.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model, info = _auto_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def hf_logits(folder, tokens=range(3, 300, 7)):
    with torch.no_grad():
        return load_hf(folder)(input_ids=torch.as_tensor(tokens)[None]).logits[0]


def edit_json(path, remove=(), **fields):
    document = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(document | fields))


def folder_bytes(folder, without=()):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in without)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
