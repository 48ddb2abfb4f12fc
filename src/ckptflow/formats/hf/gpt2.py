"""transformers' GPT-2, whose layer matrices are stored [in, out]."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckptflow.families import Gpt2, Hyper
from ckptflow.families.base import (
    ATTENTION_NORM,
    DOWN,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    MLP_NORM,
    OUT,
    POSITIONS,
    UP,
    K,
    Q,
    V,
)
from ckptflow.formats.hf.config import activation, refuse_unhandled
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Stack, Transpose
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real

MASK_BUFFERS = r"h\.\d+\.attn\.(bias|masked_bias|causal_mask|embed_positions)"
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class SharedConfig(msgspec.Struct):
    """The fields that GPT-J and CodeGen took over, with GPT-2's defaults."""

    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Real = 1e-5
    tie_word_embeddings: bool = True

    def hyper_fields(self) -> dict[str, Any]:
        return {
            "vocab": self.vocab_size,
            "width": self.n_embd,
            "layers": self.n_layer,
            "heads": self.n_head,
            "mlp": self.n_inner or 4 * self.n_embd,
            "context": self.n_positions,
            "eps": self.layer_norm_epsilon,
            "activation": activation(self.activation_function),
            "tied": self.tie_word_embeddings,
        }


class _Config(SharedConfig):
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


C = TypeVar("C", bound=SharedConfig)


def parse(path: Path, config: dict[str, Any], kind: type[C]) -> C:
    parsed = as_type(config | {name: config[alias] for alias, name in _ALIASES.items() if alias in config}, kind, path)
    refuse_unhandled(config, (*kind.__struct_fields__, *_ALIASES), parsed.tie_word_embeddings)
    return parsed


def shared_fields(hyper: Hyper) -> dict[str, Any]:
    return {
        "n_positions": hyper.context,
        "n_ctx": hyper.context,  # llama.cpp's converter looks for it
        "n_embd": hyper.width,
        "n_layer": hyper.layers,
        "n_head": hyper.heads,
        "n_inner": None if hyper.mlp == 4 * hyper.width else hyper.mlp,
        "activation_function": hyper.activation,
        "layer_norm_epsilon": hyper.eps,
    }


def layout(hyper: Hyper) -> Layout:
    return Layout(
        hyper,
        Row("transformer.wte.weight", EMBEDDING),
        Row("transformer.wpe.weight", POSITIONS),
        Row("transformer.h.{i}.ln_1.*", ATTENTION_NORM),
        Row("transformer.h.{i}.attn.c_attn.*", Transpose(Stack(Q, K, V))),
        Row("transformer.h.{i}.attn.c_proj.*", Transpose(OUT)),
        Row("transformer.h.{i}.ln_2.*", MLP_NORM),
        Row("transformer.h.{i}.mlp.c_fc.*", Transpose(UP)),
        Row("transformer.h.{i}.mlp.c_proj.*", Transpose(DOWN)),
        Row("transformer.ln_f.*", FINAL_NORM),
        Row("lm_head.weight", HEAD),
        buffers=MASK_BUFFERS,
    )


def read_hyper(path: Path, config: dict[str, Any]) -> Gpt2:
    parsed = parse(path, config, _Config)
    return Gpt2(
        **parsed.hyper_fields(),
        scale_attention=parsed.scale_attn_weights,
        scale_by_layer=parsed.scale_attn_by_inverse_layer_idx,
    )


def write_config(hyper: Gpt2, model_type: str, source: dict[str, Any]) -> dict[str, Any]:
    scaling = {"scale_attn_weights": hyper.scale_attention, "scale_attn_by_inverse_layer_idx": hyper.scale_by_layer}
    return source | shared_fields(hyper) | scaling
