"""lit-llama: one torch file and no config. Its code fixes everything but the sizes."""

import math
import re
from collections.abc import Iterator
from typing import Any

from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.sniff import container_of
from ckptflow.containers.state_dict import by_bare_name
from ckptflow.errors import InputError
from ckptflow.families import Llama
from ckptflow.families.base import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, GATE, MLP_NORM, OUT, UP, K, Q, V
from ckptflow.formats import obstacles as lacks
from ckptflow.formats.base import (
    Claim,
    Format,
    assumed,
    canonical_tensors,
    check_hyper,
    only_file,
    refuse_derived_weights,
    wants_override,
)
from ckptflow.formats.lit_llama.tokenizer import export
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import PadRows, RepeatHeads, RopePairs, Scale, Stack, Transpose, round_up
from ckptflow.plan.output import Plan, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.settings import Overrides, Target

FILE = "lit-llama.pth"
EPS, ROPE_THETA, CONTEXT, VOCAB = 1e-5, 10000.0, 2048, 32000
SIZES = {4096: (32, 32), 5120: (40, 40), 6656: (60, 52), 8192: (80, 64)}  # its tools: width -> layers, heads


def mlp_width(width: int) -> int:
    return round_up(8 * width // 3, 256)


def layout(hyper: Llama, scale: float = 1.0) -> Layout:
    """Scaling all that adds to the hidden state by s makes the fixed eps act as eps / s²."""
    vocab, mlp, size = round_up(hyper.vocab, 64), mlp_width(hyper.width), hyper.head_dim
    keys, values = (RepeatHeads(part, size, hyper.heads // hyper.kv_heads) for part in (K, V))
    return Layout(
        hyper,
        Row("transformer.wte.weight", PadRows(Scale(EMBEDDING, scale), vocab)),
        Row("transformer.h.{i}.rms_1.scale", ATTENTION_NORM),
        Row("transformer.h.{i}.attn.c_attn.weight", Stack(RopePairs(Q, size), RopePairs(keys, size), values)),
        Row("transformer.h.{i}.attn.c_proj.weight", Scale(OUT, scale)),
        Row("transformer.h.{i}.rms_2.scale", MLP_NORM),
        Row("transformer.h.{i}.mlp.c_fc1.weight", PadRows(GATE, mlp)),
        Row("transformer.h.{i}.mlp.c_fc2.weight", PadRows(UP, mlp)),
        Row("transformer.h.{i}.mlp.c_proj.weight", Transpose(PadRows(Transpose(Scale(DOWN, scale)), mlp))),
        Row("transformer.ln_f.scale", FINAL_NORM),
        Row("lm_head.weight", PadRows(hyper.head, vocab)),
    )


def claim(listing: Listing, named: str | None) -> Claim | None:
    name = named or FILE
    if name == FILE and name in listing.names:
        return Claim([name], tokenizer_above=True)
    if named and container_of(path := listing.fetch(named)).startswith("torch"):
        return Claim([named], tokenizer_above=True) if any(".rms_1." in key for key in read_state_dict(path)) else None
    return None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = only_file(checkpoint)
    refuse_derived_weights(stored := read_state_dict(path))
    names = by_bare_name(path, stored)
    embedding = stored.get(names.get("wte.weight", ""))
    if not embedding or len(embedding.shape) != 2 or not all(embedding.shape):
        raise InputError(f"{path}: the tensor transformer.wte.weight is missing or is not a matrix")
    vocab, width = embedding.shape
    heads = overrides.heads or SIZES.get(width, (0, 0))[1]
    if not heads:
        raise wants_override(path, f"the number of heads, and {width} is not the width of a lit-llama size", "heads")
    hyper = Llama(
        vocab=vocab,
        width=width,
        layers=len({match[1] for name in names if (match := re.match(r"h\.(\d+)\.", name))}) or 1,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp=mlp_width(width),
        context=overrides.context or CONTEXT,
        eps=EPS,
        tied=False,
    )
    check_hyper(path, hyper)
    tensors = canonical_tensors(path, layout(hyper), stored)
    notes = [] if overrides.context else [assumed("context", CONTEXT, "lit-llama's default of")]
    return Model("lit-llama", hyper, stored, tensors, may_be_tied=True, notes=notes)


def obstacles(hyper: Llama) -> Iterator[str]:
    yield from lacks.fixed("rope_theta", hyper.rope_theta, ROPE_THETA)
    yield from lacks.rope_types(hyper)
    yield from lacks.original_llama_block(hyper)
    if hyper.mlp > mlp_width(hyper.width):
        yield f"intermediate_size is {hyper.mlp}, wider than the {mlp_width(hyper.width)} that the format fixes"
    if hyper.width in SIZES:
        yield from lacks.fixed("num_attention_heads", hyper.heads, SIZES[hyper.width][1])


def write(index: Index, target: Target) -> Plan:
    model, hyper = index.model, index.model.hyper
    assert isinstance(hyper, Llama)
    notes, scale = [], math.sqrt(EPS / hyper.eps)
    if math.isclose(scale, 1, rel_tol=1e-7):  # GGUF keeps eps in float32
        scale = 1.0
    tensors = with_dtypes(model, layout(hyper, scale).pack(model.tensors), target, FORMAT.dtypes)
    rounds_eps = any(tensor.dtype != "float32" for tensor in tensors if tensor.view.pieces[0].scale != 1)
    if rounds_eps:
        scale = 2.0 ** round(math.log2(scale))  # any other factor would round 16-bit weights a second time
        tensors = with_dtypes(model, layout(hyper, scale).pack(model.tensors), target, FORMAT.dtypes)
        notes.append(f"eps {hyper.eps:g} becomes {EPS / scale**2:g} in 16 bits; float32 holds it exactly")
    if (hyper.layers, hyper.heads) != SIZES.get(hyper.width) or round_up(hyper.vocab, 64) != VOCAB:
        notes.append("this is none of lit-llama's four sizes, so its scripts need a LLaMAConfig built by hand")
    if padding := -hyper.vocab % 64:
        notes.append(f"{padding} rows of zeros pad the vocabulary; they give logit 0, so sampling can pick them")
    if hyper.context != CONTEXT:
        notes.append(f"lit-llama does not record the context; pass block_size={hyper.context}")
    return Plan(target, [WeightFile(FILE, "torch-zip", tensors)], {}, notes, scale, rounds_eps)


def usage(location: str, model: dict[str, Any]) -> str:
    sizes = "block_size={context}, vocab_size={vocab}, n_layer={layers}, n_head={heads}, n_embd={width}"
    load = f"model.load_state_dict(torch.load({f'{location}/{FILE}'!r}))"
    return f"model = LLaMA(LLaMAConfig({sizes.format_map(model)})); {load}"


FORMAT = Format("lit-llama", ("llama",), claim, read, obstacles, write, export, usage)
