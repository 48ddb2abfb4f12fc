"""Meta's LLaMA 1, 2 and 3: `params.json`, and one torch file for each model-parallel rank."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.state_dict import by_bare_name
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError, some
from ckptflow.families import Llama
from ckptflow.families.base import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, GATE, MLP_NORM, OUT, UP, K, Q, V
from ckptflow.families.llama import llama3_scaling
from ckptflow.formats import obstacles as lacks
from ckptflow.formats.base import (
    Claim,
    Format,
    assumed,
    canonical_tensors,
    check_hyper,
    refuse_derived_weights,
    wants_override,
)
from ckptflow.formats.meta.tokenizer import export
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import RopePairs, round_up
from ckptflow.plan.output import Plan, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.plan.view import View, stack, transpose, whole
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.documents import as_type, read_mapping, to_json
from ckptflow.records.settings import Count, Overrides, Real, Target

CONFIG, SHARD = "params.json", "consolidated.{:02}.pth"
EMBEDDING_NAME = "tok_embeddings.weight"
# `use_scaled_rope` does not give the factor. These are the published models', by width and layers.
ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0, (4096, 32): 8.0, (8192, 80): 8.0, (16384, 126): 8.0}
REFERENCE_ROPE_FACTOR = 8.0
INERT = ("max_batch_size", "vision_max_num_chunks")


class _Params(msgspec.Struct, kw_only=True):
    dim: Count
    n_layers: Count
    n_heads: Count
    n_kv_heads: Count | None = None
    vocab_size: int = -1
    multiple_of: Count = 256
    ffn_dim_multiplier: Real | None = None
    norm_eps: Real = 1e-5
    rope_theta: Real | None = None
    use_scaled_rope: bool = False
    max_seq_len: Count | None = None

    @property
    def mlp(self) -> int:
        return round_up(int(8 * self.dim // 3 * (self.ffn_dim_multiplier or 1)), self.multiple_of)


def layout(hyper: Llama) -> Layout:
    return Layout(
        hyper,
        Row(EMBEDDING_NAME, EMBEDDING),
        Row("layers.{i}.attention_norm.weight", ATTENTION_NORM),
        Row("layers.{i}.attention.wq.weight", RopePairs(Q, hyper.head_dim)),
        Row("layers.{i}.attention.wk.weight", RopePairs(K, hyper.head_dim)),
        Row("layers.{i}.attention.wv.weight", V),
        Row("layers.{i}.attention.wo.weight", OUT),
        Row("layers.{i}.ffn_norm.weight", MLP_NORM),
        Row("layers.{i}.feed_forward.w1.weight", GATE),
        Row("layers.{i}.feed_forward.w3.weight", UP),
        Row("layers.{i}.feed_forward.w2.weight", DOWN),
        Row("norm.weight", FINAL_NORM),
        Row("output.weight", hyper.head),
        buffers=r"(.*\.)?rope\.freqs",
    )


def claim(listing: Listing, named: str | None) -> Claim | None:
    shards = [name for name in listing.names if re.fullmatch(r"consolidated\.\d\d\.pth", name)]
    if CONFIG not in listing.names or not shards or named not in (None, CONFIG, *shards):
        return None
    if missing := [SHARD.format(n) for n in range(len(shards)) if SHARD.format(n) not in shards]:
        raise InputError(f"{listing.label}: the shard {missing[0]} is missing")
    return Claim(shards, [CONFIG], tokenizer_above=True)


def _read_params(path: Path) -> _Params:
    fields = read_mapping(path)
    for key, value in fields.items():
        if value and value != -1 and key not in (*_Params.__struct_fields__, *INERT):
            raise InputError(f"{path}: {key} is set, so this is not a plain, unquantised LLaMA text model")
    return as_type(fields, _Params, path)


def _join_shards(paths: list[str], params: _Params) -> tuple[dict[str, Stored], dict[str, View], dict[str, str]]:
    """Every shard's tensors, the joined views, and which tensors only repeat another."""
    shards = [read_state_dict(Path(path)) for path in paths]
    for path, shard in zip(paths, shards, strict=True):
        refuse_derived_weights(shard)
        if odd := [name for name in shard | shards[0] if _shape(shard, name) != _shape(shards[0], name)]:
            raise InputError(f"{path}: disagrees with {paths[0]} about {some(odd)}")
    stored = {f"{name} (shard {n})": tensor for n, shard in enumerate(shards) for name, tensor in shard.items()}
    views, copies = dict[str, View](), dict[str, str]()
    for name, stored_name in by_bare_name(paths[0], shards[0]).items():
        shape, keys = shards[0][stored_name].shape, [f"{stored_name} (shard {n})" for n in range(len(shards))]
        repeats = len(shards) if len(shape) != 2 else 1
        if name.endswith(("wk.weight", "wv.weight")):
            repeats = max(1, len(shards) // (params.n_kv_heads or params.n_heads))
        if name.endswith("wq.weight") and len(shape) == 2 and 0 < shape[0] * len(shards) < params.dim:
            raise InputError(
                f"{Path(paths[0]).parent}: the shard {SHARD.format(len(shards))} is missing, "
                f"or dim in {CONFIG} is wrong: the weights call for {params.dim // shape[0]} shards"
            )
        copies |= {key: keys[n - n % repeats] for n, key in enumerate(keys) if n % repeats}
        parts = [whole(key, shape) for key in keys[::repeats]]
        by_columns = name.endswith(("wo.weight", "w2.weight")) or (
            name == EMBEDDING_NAME and params.dim not in shape[1:]
        )
        if len(parts) == 1:
            views[name] = parts[0]
        else:
            views[name] = transpose(stack(list(map(transpose, parts)))) if by_columns else stack(parts)
    return stored, views, copies


def _shape(shard: dict[str, Stored], name: str) -> tuple[int, ...] | None:
    return shard[name].shape if name in shard else None


def _published_context(params: _Params, vocab: int) -> int | None:
    if vocab == 128256:
        return 131072 if params.use_scaled_rope else 8192
    if vocab == 32000 and params.dim in (4096, 5120, 6656, 8192) and params.rope_theta in (None, 10000):
        llama_1 = params.norm_eps == 1e-6 or (params.dim == 8192 and params.n_kv_heads in (None, params.n_heads))
        return 2048 if llama_1 else 4096
    return None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = Path(checkpoint.configs[CONFIG])
    params = _read_params(path)
    stored, views, copies = _join_shards([checkpoint.weights[name] for name in sorted(checkpoint.weights)], params)
    if EMBEDDING_NAME not in views or not views[EMBEDDING_NAME].shape:
        raise InputError(f"{path.parent}: the tensor {EMBEDDING_NAME} is missing")
    vocab = params.vocab_size if params.vocab_size > 0 else views[EMBEDDING_NAME].shape[0]
    if not (context := params.max_seq_len or overrides.context or _published_context(params, vocab)):
        raise wants_override(path, "the context length, and this is no published LLaMA", "context")
    factor = overrides.rope_factor or ROPE_FACTORS.get((params.dim, params.n_layers))
    if params.use_scaled_rope and not factor:
        raise wants_override(path, "the RoPE scaling factor (8 for LLaMA 3.1, 32 for 3.2)", "rope_factor")
    if vocab == 128256 and not params.rope_theta:
        raise InputError(f"{path}: rope_theta is absent, and LLaMA 2 and 3 assume different values; add it")
    hyper = Llama(
        vocab=vocab,
        width=params.dim,
        layers=params.n_layers,
        heads=params.n_heads,
        kv_heads=params.n_kv_heads or params.n_heads,
        head_dim=params.dim // params.n_heads,
        mlp=params.mlp,
        context=context,
        eps=params.norm_eps,
        tied=False,
        rope_theta=params.rope_theta or 10000.0,
        rope_scaling=llama3_scaling(factor) if factor and params.use_scaled_rope else {},
    )
    check_hyper(path, hyper)
    tensors = canonical_tensors(path.parent, layout(hyper), stored, views)
    notes = [] if params.max_seq_len or overrides.context else [assumed("context", context, "the published model's")]
    if hyper.rope_scaling and not overrides.rope_factor:
        notes.append(assumed("rope_factor", hyper.rope_scaling["factor"], "the published model's"))
    return Model("meta", hyper, stored, tensors, may_be_tied=True, copies=copies, notes=notes)


def obstacles(hyper: Llama) -> Iterator[str]:
    yield from lacks.original_llama_block(hyper)
    yield from lacks.rope_types(hyper, "llama3")
    if hyper.rope_type == "llama3":
        factor = ROPE_FACTORS.get((hyper.width, hyper.layers), REFERENCE_ROPE_FACTOR)
        for key, only in llama3_scaling(factor).items():
            yield from lacks.fixed(f"rope_scaling.{key}", hyper.rope_scaling[key], only)


def _write_params(hyper: Llama) -> bytes:
    params = _Params(
        dim=hyper.width,
        n_layers=hyper.layers,
        n_heads=hyper.heads,
        n_kv_heads=hyper.kv_heads,
        vocab_size=hyper.vocab,
        norm_eps=hyper.eps,
        rope_theta=hyper.rope_theta,
        use_scaled_rope=bool(hyper.rope_scaling),
    )
    if params.mlp != hyper.mlp:
        params.multiple_of, params.ffn_dim_multiplier = 1, (hyper.mlp + 0.5) / (8 * hyper.width // 3)
    # Meta's older loaders reject a field that they do not know, and all pass max_seq_len themselves.
    return to_json({key: value for key, value in msgspec.to_builtins(params).items() if value})


def write(index: Index, target: Target) -> Plan:
    hyper = index.model.hyper
    assert isinstance(hyper, Llama)
    tensors = with_dtypes(index.model, layout(hyper).pack(index.model.tensors), target, FORMAT.dtypes)
    notes = [f"{CONFIG} does not record the context, which is {hyper.context}"]
    return Plan(target, [WeightFile(SHARD.format(0), "torch-zip", tensors)], {CONFIG: _write_params(hyper)}, notes)


def usage(location: str, model: dict[str, Any]) -> str:
    tokenizer = f"{location}/tokenizer.model"
    return f"Llama.build({location!r}, {tokenizer!r}, max_seq_len={model['context']}, max_batch_size=1)"


FORMAT = Format("meta", ("llama",), claim, read, obstacles, write, export, usage)
