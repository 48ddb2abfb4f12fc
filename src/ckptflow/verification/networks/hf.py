"""Hugging Face folders, run by transformers' own config classes and layers."""

from copy import copy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping
from ckptflow.tokenizer import TokenIds
from ckptflow.verification.networks.base import (
    Given,
    MismatchError,
    Network,
    Rope,
    Settings,
    Tensors,
    llama3_frequencies,
    plain_frequencies,
)
from ckptflow.verification.weights import Weights

_SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


def _rope(config: Any, size: int) -> Rope:
    """In float64 where that is short: float32 rounding alone can pass the tolerance on frequencies."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    frequencies = plain_frequencies(rope["rope_theta"], int(size * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] == "default":
        return Rope(frequencies)
    if rope["rope_type"] == "linear":
        return Rope(frequencies / rope["factor"])
    if rope["rope_type"] == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        return Rope(llama3_frequencies(frequencies, *(rope[key] for key in keys)))
    found, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Rope(found.double(), gain)


def yarn(theta: float, size: int, factor: float, original: int) -> Rope:
    from transformers import LlamaConfig

    rope: Any = {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": original,
    }
    return _rope(LlamaConfig(head_dim=size, rope_parameters=rope, max_position_embeddings=int(original * factor)), size)


class _Transformers(Network):
    HEAD = "lm_head.weight"
    CLASSES: tuple[tuple[str, str, str], ...]  # model_type, the prefix of its classes, its layer
    LAYERS: str
    EPS: str
    ACTIVATION: str

    def __init__(self, checkpoint: Checkpoint, weights: Weights, given: Given) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        fields = read_mapping(Path(checkpoint.configs["config.json"]))
        fields.setdefault("model_type", given.model_type)
        model_type, self._given = fields["model_type"], given
        for known, prefix, layer in self.CLASSES:
            if known == model_type:
                self._code = import_module(f"transformers.models.{known}.modeling_{known}")
                self._layer_class, config_class = getattr(self._code, layer), getattr(self._code, f"{prefix}Config")
                break
        else:
            raise MismatchError(f"model_type is {model_type!r}, which is not of the source's family")
        if fields.get("is_causal") is False:  # the explicit mask would hide it
            raise MismatchError("is_causal is false, so attention sees later tokens")
        if "AutoModel" in str(fields.get("auto_map")) and not given.qkv_parts:
            raise MismatchError("auto_map names code of the checkpoint's own, which cannot be checked")
        try:
            self._config = config = config_class.from_dict(fields, attn_implementation="eager")
        except Exception as error:  # its validators raise many kinds
            raise MismatchError(f"transformers rejects config.json: {' '.join(str(error).split())}") from error
        activation, stops = getattr(config, self.ACTIVATION), fields.get("eos_token_id")
        self.is_tied = config.tie_word_embeddings
        self.ids = TokenIds(
            fields.get("bos_token_id"),
            tuple(stops) if isinstance(stops, list) else () if stops is None else (stops,),
            fields.get("pad_token_id"),
        )
        self.settings = Settings(
            vocab=config.vocab_size,
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
            context=config.max_position_embeddings,
            eps=getattr(config, self.EPS),
            activation=_SAME_ACTIVATION.get(activation, activation),
        )
        self._finish_settings()
        self._parameters = list(self._build(0, self.settings.eps).state_dict())

    def _finish_settings(self) -> None:
        raise NotImplementedError

    def _build(self, layer: int, eps: float) -> Any:
        config = copy(self._config)
        setattr(config, self.EPS, eps)
        with torch.device("meta"):
            return self._layer_class(config, layer).eval()

    def layer_names(self, layer: int) -> dict[str, str]:
        return {name: f"{self.LAYERS}.{layer}.{name}" for name in self._parameters}

    def _position_arguments(self, turns: Any) -> dict[str, Any]:
        return {}

    def run_layer(self, layer: int, tensors: Tensors, hidden: Tensor, eps: float, mask: Tensor, turns: Any) -> Tensor:
        module = self._build(layer, eps)
        module.load_state_dict(tensors, assign=True)
        found: Tensor = module(hidden[None], attention_mask=mask[None, None], **self._position_arguments(turns))[0]
        return found


class HfLlama(_Transformers):
    CLASSES = tuple((name.lower(), name, f"{name}DecoderLayer") for name in ("Llama", "Mistral", "Qwen2", "Qwen3"))
    EMBEDDING, LAYERS, EPS, ACTIVATION = "embed_tokens.weight", "layers", "rms_norm_eps", "hidden_act"

    def _finish_settings(self) -> None:
        config, layers = self._config, self.settings.layers
        size = getattr(config, "head_dim", None) or self.settings.head_dim
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        window = getattr(config, "sliding_window", None)
        windows = {layer: window for layer, kind in enumerate(kinds) if window and kind == "sliding_attention"}
        self.settings = self.settings._replace(head_dim=size, rope=_rope(config, size), windows=windows)
        if (rope := config.rope_parameters)["rope_type"] == "dynamic":
            self.settings = self.settings._replace(rope_beyond_context=f"dynamic, by {rope['factor']:g}")

    def _position_arguments(self, turns: Any) -> dict[str, Any]:
        return {"position_embeddings": tuple(part.repeat(1, 2)[None] for part in turns)}

    def final_norm(self, weights: Weights, hidden: Tensor, eps: float) -> Tensor:
        norm = self._build(0, eps).input_layernorm  # the class of the final norm too
        norm.load_state_dict({"weight": weights["norm.weight"].read()}, assign=True)
        found: Tensor = norm(hidden)
        return found


class _LayerNormed(_Transformers):
    EMBEDDING, LAYERS, EPS, ACTIVATION = "wte.weight", "h", "layer_norm_epsilon", "activation_function"

    def final_norm(self, weights: Weights, hidden: Tensor, eps: float) -> Tensor:
        weight, bias = weights["ln_f.weight"].read(), weights["ln_f.bias"].read()
        return torch.nn.functional.layer_norm(hidden, hidden.shape[-1:], weight, bias, eps)


class HfGpt2(_LayerNormed):
    CLASSES = (("gpt2", "GPT2", "GPT2Block"),)
    POSITIONS = "wpe.weight"

    def _finish_settings(self) -> None:
        scaling = self.settings.attention_scaling if self._config.scale_attn_weights else "off"
        by_layer = " and by layer" if self._config.scale_attn_by_inverse_layer_idx else ""
        self.settings = self.settings._replace(attention_scaling=scaling + by_layer)


class HfGptJ(_LayerNormed):
    CLASSES = (("gptj", "GPTJ", "GPTJBlock"), ("codegen", "CodeGen", "CodeGenBlock"))

    def _finish_settings(self) -> None:
        self.settings = self.settings._replace(rope=Rope(plain_frequencies(10000, self._config.rotary_dim)))

    def _build(self, layer: int, eps: float) -> Any:
        module = super()._build(layer, eps)
        if self._given.qkv_parts:
            module.attn.mp_num = self._given.qkv_parts  # the one line in which CodeGen2's own code differs
        return module

    def _position_arguments(self, turns: Any) -> dict[str, Any]:
        cos, sin = turns
        return {"position_embeddings": (sin[None], cos[None])}


NETWORKS = {"llama": HfLlama, "gpt2": HfGpt2, "gptj": HfGptJ}
