"""Hugging Face folders. `hf` keeps the source's architecture; `gptj` and `codegen` choose one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptflow.containers.dtypes import FLOATS
from ckptflow.containers.state_dict import by_bare_name, without_wrappers
from ckptflow.containers.stored import Stored
from ckptflow.families import AnyHyper, GptJ, Hyper, Llama, Opaque
from ckptflow.formats.base import Format, canonical_tensors, check_hyper, refuse_derived_weights, whole_views
from ckptflow.formats.hf import config as common
from ckptflow.formats.hf import folder, gpt2, gptj, llama
from ckptflow.formats.hf.tokenizer import export
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout
from ckptflow.plan.output import Plan
from ckptflow.plan.precision import with_dtypes
from ckptflow.records.checkpoint import Checkpoint, Copy
from ckptflow.records.settings import Overrides, Target

_FAMILY_MODULES = {"gpt2": gpt2, "gptj": gptj, "codegen": gptj} | dict.fromkeys(llama.DEFAULTS, llama)
_HEAD = "lm_head.weight"


def _layout(hyper: Hyper, qkv_parts: int | None) -> Layout:
    if isinstance(hyper, GptJ):
        return gptj.layout(hyper, qkv_parts)
    return llama.layout(hyper) if isinstance(hyper, Llama) else gpt2.layout(hyper)


def _read_hyper(path: Path, config: dict[str, Any]) -> AnyHyper:
    module = _FAMILY_MODULES.get(config["model_type"])
    if not module:
        return Opaque(f"unsupported architecture: model_type is {config['model_type']!r}")
    try:
        hyper: AnyHyper = module.read_hyper(path, config)
    except common.UnhandledError as error:
        return Opaque(str(error))
    return hyper


def _read_opaque(hyper: Opaque, stored: dict[str, Stored], config: dict[str, Any]) -> Model:
    stored = without_wrappers(stored)
    return Model("hf", hyper, stored, whole_views(stored), common.token_ids(config, None), json.dumps(config))


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = Path(checkpoint.configs[folder.CONFIG])
    config = common.read_config(path)
    refuse_derived_weights(stored := folder.read_tensors(checkpoint))
    hyper = _read_hyper(path, config)
    if isinstance(hyper, Opaque):
        return _read_opaque(hyper, stored, config)
    check_hyper(path, hyper)
    parts = gptj.qkv_parts(checkpoint, config, overrides, hyper) if config["model_type"] == "codegen" else None
    names, views = by_bare_name(path.parent, stored), whole_views(stored)
    embedding = "embed_tokens.weight" if isinstance(hyper, Llama) else "wte.weight"
    stores_both = hyper.tied and _HEAD in names and embedding in names
    if stores_both:
        hyper = replace(hyper, tied=False)
    elif hyper.tied and _HEAD in names:
        views[embedding] = views.pop(names[_HEAD])
    where = next(iter(checkpoint.weights.values())) if len(checkpoint.weights) == 1 else path.parent
    tensors = canonical_tensors(where, _layout(hyper, parts), stored, views)
    name = config["model_type"] if isinstance(hyper, GptJ) else "hf"
    ids = common.token_ids(config, hyper.vocab)
    return Model(
        name,
        hyper,
        stored,
        tensors,
        ids,
        json.dumps(config),
        parts,
        may_be_tied=stores_both,
        said_to_be_tied=stores_both,
    )


def write(index: Index, target: Target) -> Plan:
    model, hyper, config = index.model, index.model.hyper, json.loads(index.model.hf_config)
    files: dict[str, bytes | Copy] = {}
    if isinstance(hyper, Opaque):
        views = dict(sorted(model.tensors.items()))
        files |= {name: Copy(path) for name, path in index.source.checkpoint.configs.items() if folder.travels(name)}
    else:
        natural = hyper.architecture if isinstance(hyper, Llama) else hyper.family
        model_type = config.get("model_type", natural) if target.format == "hf" else target.format
        views = _layout(hyper, gptj.TRANSFORMERS_PARTS if model_type == "codegen" else None).pack(model.tensors)
        config = _FAMILY_MODULES[model_type].write_config(hyper, model_type, config)
        config = common.with_shared_fields(config, hyper, model_type, index.tokenizer.ids)
    tensors = with_dtypes(model, views, target, (*FLOATS, "float64"))
    weights, shard_index = folder.shard(tensors, target.max_shard_size)
    files |= shard_index | {folder.CONFIG: common.dump_config(config, {tensor.dtype for tensor in tensors})}
    return Plan(target, weights, files)


def obstacles(hyper: AnyHyper) -> Iterator[str]:
    if isinstance(hyper, Llama):
        yield from llama.obstacles(hyper)


def usage(location: str, model: dict[str, Any]) -> str:
    loader = "AutoModel" if model["family"] == Opaque.family else "AutoModelForCausalLM"
    return f"model = transformers.{loader}.from_pretrained({location!r})"


HF = Format(
    "hf", ("llama", "gpt2", "gptj", Opaque.family), folder.claim, read, obstacles, write, export, usage, sharded=True
)
GPTJ = HF._replace(name="gptj", families=("gptj",))
CODEGEN = GPTJ._replace(name="codegen", obstacles=gptj.codegen_obstacles)
