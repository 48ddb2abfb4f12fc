"""GPT-J, and CodeGen, which differs only in packing Q, V and K into one matrix."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptflow.errors import InputError
from ckptflow.families import GptJ, Hyper
from ckptflow.families.base import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, HEAD, OUT, UP, K, Q, V
from ckptflow.formats.base import wants_override
from ckptflow.formats.hf import gpt2
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Interleave
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.settings import Count, Overrides

TRANSFORMERS_PARTS = 4  # fixed in its code, so that is what we always write


class _Config(gpt2.SharedConfig):
    vocab_size: Count = 50400
    n_positions: Count = 2048
    n_embd: Count = 4096
    n_layer: Count = 28
    n_head: Count = 16
    tie_word_embeddings: bool = False
    rotary_dim: Count = 64


def layout(hyper: GptJ, qkv_parts: int | None) -> Layout:
    if qkv_parts:
        attention = [Row("transformer.h.{i}.attn.qkv_proj.weight", Interleave(Q, V, K, groups=qkv_parts))]
    else:
        attention = [
            Row("transformer.h.{i}.attn.q_proj.weight", Q),
            Row("transformer.h.{i}.attn.k_proj.weight", K),
            Row("transformer.h.{i}.attn.v_proj.weight", V),
        ]
    return Layout(
        hyper,
        Row("transformer.wte.weight", EMBEDDING),
        Row("transformer.h.{i}.ln_1.*", ATTENTION_NORM),
        *attention,
        Row("transformer.h.{i}.attn.out_proj.weight", OUT),
        Row("transformer.h.{i}.mlp.fc_in.*", UP),
        Row("transformer.h.{i}.mlp.fc_out.*", DOWN),
        Row("transformer.ln_f.*", FINAL_NORM),
        Row("lm_head.*", HEAD),
        buffers=gpt2.MASK_BUFFERS,
    )


def read_hyper(path: Path, config: dict[str, Any]) -> GptJ:
    parsed = gpt2.parse(path, config, _Config)
    return GptJ(**parsed.hyper_fields(), rotary_dim=parsed.rotary_dim)


def qkv_parts(checkpoint: Checkpoint, config: dict[str, Any], overrides: Overrides, hyper: Hyper) -> int:
    """No config states it. CodeGen2 1B and 3.7B have 8, in code of their own, and alone have a `head_dim` key."""
    where = checkpoint.configs["config.json"]
    parts = 8 if config.get("head_dim") in (128, 256) else TRANSFORMERS_PARTS
    if code := checkpoint.configs.get("modeling_codegen.py"):
        literals = set(
            re.findall(rb"(?m)^\s*(?:self\.)?mp_num\s*=\s*([1-9]\d{0,3})\s*(?:#.*)?$", Path(code).read_bytes())
        )
        if len(literals) != 1 and not overrides.qkv_parts:
            raise wants_override(code, "one plain value of mp_num", "qkv_parts")
        parts = int(literals.pop()) if literals else parts
    parts = overrides.qkv_parts or parts
    if hyper.heads % parts:
        raise InputError(f"{where}: {hyper.heads} heads cannot be packed in {parts} parts; check `qkv_parts`")
    return parts


def codegen_obstacles(hyper: GptJ) -> Iterator[str]:
    if hyper.heads % TRANSFORMERS_PARTS:
        yield f"n_head is {hyper.heads}, and the format packs heads in {TRANSFORMERS_PARTS} equal parts"


def write_config(hyper: GptJ, model_type: str, source: dict[str, Any]) -> dict[str, Any]:
    config = source | gpt2.shared_fields(hyper) | {"rotary_dim": hyper.rotary_dim}
    config.pop("head_dim", None)  # it would mark the result as packed in 8 parts
    if source.get("model_type") == "codegen" and model_type == "gptj":
        config.setdefault("tokenizer_class", "CodeGenTokenizer")
    return config
