"""Meta's LLaMA 1, 2 and 3: `params.json`, and one torch file for each model-parallel rank.

Mistral's own downloads have the same names in one safetensors file, and are read too.
"""

import re
from pathlib import Path

import msgspec

from ckptflow.architectures.llama import LLAMA
from ckptflow.bindings import Binding
from ckptflow.bindings.fitting import fit
from ckptflow.bindings.keys import Config, recorded
from ckptflow.errors import InputError
from ckptflow.formats.base import Claim, Format, assumed, canonical_tensors, family_of, spec_of, wants_override
from ckptflow.formats.meta import params
from ckptflow.formats.meta.params import LLAMA3_VOCAB, META, MISTRAL, REFERENCE_ROPE_FACTOR, ROPE_FACTORS
from ckptflow.formats.meta.shards import EMBEDDING_NAME, SHARD, join_shards
from ckptflow.formats.meta.tokenizer import export
from ckptflow.formats.stating import as_each, obstacles_to, other_family, read_whole_spec, with_plainest_architecture
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import RopePairs
from ckptflow.plan.output import Plan, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.documents import as_type, read_mapping, to_json
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Count, Overrides, Target
from ckptflow.spec import Spec
from ckptflow.spec.names import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, GATE, HEAD, MLP_NORM, OUT, UP, K, Q, V
from ckptflow.tokenizer.reading import load

CONFIG, MISTRALS_FILE = "params.json", "consolidated.safetensors"
HELD = ("llama", "mistral")
_CONTEXT_KEYS = ("max_seq_len", "max_position_embeddings")
_INERT = (*_CONTEXT_KEYS, "max_batch_size", "vision_max_num_chunks", "model_type", "v_head_dim")
_CACHED_POSITIONS = 8192  # Meta's code allocates its cache for all of them at once


class _Sizes(msgspec.Struct):
    """What it takes to join the shards."""

    dim: Count
    n_layers: Count
    n_heads: Count
    n_kv_heads: Count | None = None
    vocab_size: int = -1


def layout(spec: Spec) -> Layout:
    rows = [
        Row(EMBEDDING_NAME, EMBEDDING),
        Row("layers.{i}.attention_norm.weight", ATTENTION_NORM),
        Row("layers.{i}.attention.wq.weight", RopePairs(Q, spec.attention.head_dim)),
        Row("layers.{i}.attention.wk.weight", RopePairs(K, spec.attention.head_dim)),
        Row("layers.{i}.attention.wv.weight", V),
        Row("layers.{i}.attention.wo.weight", OUT),
        Row("layers.{i}.ffn_norm.weight", MLP_NORM),
        Row("layers.{i}.feed_forward.w1.weight", GATE),
        Row("layers.{i}.feed_forward.w3.weight", UP),
        Row("layers.{i}.feed_forward.w2.weight", DOWN),
        Row("norm.weight", FINAL_NORM),
        Row("output.weight", HEAD),
    ]
    return Layout(spec, rows, buffers=r"(.*\.)?rope\.freqs")


def claim(listing: Listing, named: str | None) -> Claim | None:
    shards = [name for name in listing.names if re.fullmatch(r"consolidated\.\d\d\.pth", name)]
    if CONFIG not in listing.names:
        return None
    if MISTRALS_FILE in listing.names and (named == MISTRALS_FILE or (named in (None, CONFIG) and not shards)):
        return Claim([MISTRALS_FILE], [CONFIG])
    if not shards or named not in (None, CONFIG, *shards):
        return None
    if missing := [SHARD.format(n) for n in range(len(shards)) if SHARD.format(n) not in shards]:
        raise InputError(f"{listing.label}: the shard {missing[0]} is missing; download it")
    return Claim(shards, [CONFIG], tokenizer_above=True)


def _binding_of(path: Path, config: Config) -> Binding:
    binding = MISTRAL if {"hidden_dim", "head_dim"} & config.keys() else META
    if binding is MISTRAL and "hidden_dim" not in config:
        binding = MISTRAL.after(META)
    for key, value in config.items():
        if value and value != -1 and key not in binding.key_names and key not in _INERT:
            raise InputError(
                f"{path}: {key} is set, and only dense, unquantised text models can be read from this layout; "
                "convert the model's Hugging Face folder instead"
            )
    return binding


def _unrecorded(path: Path, config: Config, sizes: _Sizes, overrides: Overrides) -> tuple[Config, list[str]]:
    """What the files leave to the user or to the code that loads them, and a note on each thing assumed."""
    facts, notes = {}, []
    if not (context := next(filter(None, map(config.get, _CONTEXT_KEYS)), overrides.context)):
        if not (context := params.published_context(config, sizes.vocab_size)):
            raise wants_override(path, "the context length, and this is no published model", "context")
        notes.append(assumed("context", context, "the published model's"))
    if config.get("use_scaled_rope"):
        if not (factor := overrides.rope_factor or ROPE_FACTORS.get((sizes.dim, sizes.n_layers))):
            raise wants_override(path, "the RoPE scaling factor (8 for LLaMA 3.1, 32 for 3.2)", "rope_factor")
        facts[params.ROPE_FACTOR] = factor
        notes += [] if overrides.rope_factor else [assumed("rope_factor", factor, "the published model's")]
    if sizes.vocab_size == LLAMA3_VOCAB and not config.get("rope_theta"):
        raise InputError(f"{path}: rope_theta is absent, and LLaMA 2 and 3 assume different values; add it")
    if "hidden_dim" in config and not config.get("rope_theta") and not config.get("sliding_window"):
        facts["rope_theta"] = 1e6  # as Mistral's code has it; its first model, which has the window, used 10000
    return facts | {params.CONTEXT: context, "vocab_size": sizes.vocab_size}, notes


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = Path(checkpoint.configs[CONFIG])
    config = recorded(read_mapping(path))
    binding, sizes = _binding_of(path, config), as_type(config, _Sizes, path)
    paths = [checkpoint.weights[name] for name in sorted(checkpoint.weights)]
    stored, views, copies = join_shards(paths, sizes.dim, sizes.n_kv_heads or sizes.n_heads)
    if EMBEDDING_NAME not in views or not views[EMBEDDING_NAME].shape:
        raise InputError(f"{path.parent}: the tensor {EMBEDDING_NAME} is missing; download the model again")
    if sizes.vocab_size < 1:
        sizes.vocab_size = views[EMBEDDING_NAME].shape[0]
    facts, notes = _unrecorded(path, config, sizes, overrides)
    spec = read_whole_spec(path, binding, config | facts, LLAMA.start)
    spec = with_plainest_architecture(as_each(spec, HELD if binding is META else HELD[::-1]))
    tensors, family = canonical_tensors(path.parent, layout(spec), stored, views), family_of(spec)
    return Model(
        "meta", spec, dict(stored), tensors, description=family, may_be_tied=not spec.tied, copies=copies, notes=notes
    )


def obstacles(spec: Spec) -> list[str]:
    return other_family(spec, LLAMA.family) or obstacles_to(spec, META, LLAMA.start)


def _params(index: Index, spec: Spec) -> bytes:
    """The code of LLaMA 1 and 2 rejects fields that it does not know. LLaMA 3's assumes another RoPE base."""
    config = {key: value for key, value in recorded(META.write(spec)).items() if value}
    vocabulary = load(index.tokenizer).vocabulary
    is_llama3 = spec.vocab == LLAMA3_VOCAB or spec.rope.scaling or (vocabulary and vocabulary.scheme == "bytes")
    if spec.rope.theta == 10000 and not is_llama3:
        del config["rope_theta"]
    return to_json(config)


def write(index: Index, target: Target) -> Plan:
    fitted = fit(spec := spec_of(index), META, LLAMA.start)
    views = layout(fitted.held).pack(fitted.tensors(index.model.tensors))
    tensors = with_dtypes(index.model, views, target, FORMAT.dtypes)
    notes = [f"{CONFIG} does not record the context, which is {spec.context}"]
    if (scaling := spec.rope.scaling) and scaling.factor != REFERENCE_ROPE_FACTOR:
        notes.append(
            f"Meta's code scales RoPE by {REFERENCE_ROPE_FACTOR:g} where this model has {scaling.factor:g}; "
            "the files equal Meta's own for this size, and run there as those do"
        )
    return Plan(target, [WeightFile(SHARD.format(0), "torch-zip", tensors)], {CONFIG: _params(index, spec)}, notes)


def usage(location: str, manifest: Manifest) -> str:
    model = manifest.model
    sizes = f"max_seq_len={min(model['context'], _CACHED_POSITIONS)}, max_batch_size=1"
    if model["rope_scaling"]:  # LLaMA 3.1 and later run only in the llama-models package, which has its own tokenizer
        return f"from llama_models.llama3.generation import Llama3; generator = Llama3.build({location!r}, {sizes})"
    return f"from llama import Llama; generator = Llama.build({location!r}, {f'{location}/tokenizer.model'!r}, {sizes})"


FORMAT = Format("meta", HELD, claim, read, obstacles, write, export, usage)
