"""What `config.json` has in common across architectures."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ckptflow.containers.dtypes import REAL
from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.errors import InputError
from ckptflow.families import Hyper
from ckptflow.records.documents import read_mapping
from ckptflow.records.privacy import without_private
from ckptflow.tokenizer import TokenIds

MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gptj": "GPTJForCausalLM",
    "codegen": "CodeGenForCausalLM",
}
_SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
# Configs collect harmless keys without end, so an unknown one counts only if it speaks of the computation.
_ABOUT_THE_FUNCTION = re.compile(
    r"rope|rotary|alibi|softcap|multiplier|scal(e|ing|ar)|clip|expert|moe|norm|bias|window|attn|attention|causal"
    r"|parallel_(res|block)|activation|position|layer_types|per_layer|logit|sink|residual|pruned|mup"
)
_HARMLESS = re.compile(
    r"^_|^summary_|^output_(attentions|logits|router_logits)$|dropout|pdrop|implementation|flash|upcast|checkpointing|grad|loss"
)
_ON_BY_DEFAULT = ("is_causal", "rotary", "scale_attn_weights")


class UnhandledError(Exception):
    """The config describes something that only `hf` -> `hf` can carry."""


def read_config(path: Path) -> dict[str, Any]:
    refuse_placeholder(path)
    config = read_mapping(path)
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", "bitsandbytes") if isinstance(quantisation, dict) else quantisation
        raise InputError(f"{path}: the model is already quantised ({method}); convert the unquantised model")
    if not isinstance(config.get("model_type"), str):  # configs from before 2020 lack it
        named = (name for name, cls in MODEL_CLASSES.items() if cls in str(config.get("architectures")))
        config["model_type"] = next(named, "gpt2" if {"n_ctx", "n_embd"} <= set(config) else "")
    return config


def activation(name: str) -> str:
    return _SAME_ACTIVATION.get(name, name)


def _is_neutral(key: str, value: object) -> bool:
    if key in _ON_BY_DEFAULT:
        return value in (None, True)
    if isinstance(value, list):
        return all(item == "full_attention" for item in value)
    return not value or (value == 1 and value is not True)


def refuse_unhandled(config: dict[str, Any], handled: Collection[str], tied: bool) -> None:
    model_type = config["model_type"]
    classes = [MODEL_CLASSES[model_type].lower(), *([f"{model_type}model"] if tied else [])]
    named = config.get("architectures")
    if named and not any(cls in str(named).lower() for cls in classes):
        raise UnhandledError(f"unsupported architecture: {named} is not a causal language model that we know")
    if model_type != "codegen" and "AutoModel" in str(config.get("auto_map")):
        raise UnhandledError("auto_map names code of the checkpoint's own, which may change the model's function")
    for key, value in config.items():
        if key in handled or _HARMLESS.search(key) or _is_neutral(key, value):
            continue
        if _ABOUT_THE_FUNCTION.search(key):
            raise UnhandledError(f"{key} is {value!r}, which changes the model's function and is not handled")


def token_ids(config: dict[str, Any], vocab: int | None) -> TokenIds:
    """Ids outside the vocabulary, such as -1 or a leftover default, stand for none."""

    def valid(key: str) -> list[int]:
        found = config[key] if isinstance(config.get(key), list) else [config.get(key)]
        return [n for n in found if type(n) is int and n >= 0 and (vocab is None or n < vocab)]

    bos, pad = (next(iter(valid(key)), None) for key in ("bos_token_id", "pad_token_id"))
    return TokenIds(bos=bos, stops=tuple(valid("eos_token_id")), pad=pad)


def with_shared_fields(config: dict[str, Any], hyper: Hyper, model_type: str, ids: TokenIds) -> dict[str, Any]:
    if "model_type" not in config:
        stops = list(ids.stops) if len(ids.stops) > 1 else next(iter(ids.stops), None)
        config = config | {"bos_token_id": ids.bos, "eos_token_id": stops, "pad_token_id": ids.pad}
    shared = {"model_type": model_type, "architectures": [MODEL_CLASSES[model_type]], "vocab_size": hyper.vocab}
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    return kept | shared | {"tie_word_embeddings": hyper.tied}


def dump_config(config: dict[str, Any], dtypes: Collection[str]) -> bytes:
    # transformers casts to this dtype on loading, so for mixed tensors it must be one that holds them all.
    real = [dtype for dtype in dtypes if dtype in REAL]
    dtype = real[0] if len(real) == 1 else "float64" if "float64" in real else "float32"
    stale = ("_name_or_path", "name_or_path", "transformers_weights")
    fields = {key: value for key, value in without_private(config).items() if key not in stale} | {
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    return json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"
