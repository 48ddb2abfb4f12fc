"""Plans a Hugging Face folder: by the architecture's table, or with every tensor under the name that it has."""

import json
import re

from msgspec.structs import replace

from ckptflow.architectures import ARCHITECTURES
from ckptflow.architectures.gptj import GPTJ
from ckptflow.bindings.fitting import fit
from ckptflow.bindings.keys import Config
from ckptflow.containers.dtypes import FLOATS
from ckptflow.containers.state_dict import bare
from ckptflow.encodings.entries import FP8
from ckptflow.formats.hf import codegen, folder, fp8
from ckptflow.formats.hf.config import config_for, dump_config, loading_dtype
from ckptflow.formats.hf.float32_modules import kept_in_float32
from ckptflow.formats.hf.tensors import layout
from ckptflow.plan.index import Index, Model
from ckptflow.plan.output import Plan, Planned
from ckptflow.plan.precision import common_dtype
from ckptflow.plan.view import View, whole
from ckptflow.records.settings import Target
from ckptflow.spec import Spec

_HELD = (*FLOATS, "float64")
# Masks and clipping bounds may be infinite, or too large for a cast, and are no sign of a diverged run.
_NOT_A_WEIGHT = re.compile(r"(mask|masked_bias|(^|\.)(attn|attention)\.bias|inv_freq|_min|_max)$")
# transformers loads these only from a quantised checkpoint, so a dequantised one needs them fused again.
_LLAMA4_EXPERT = re.compile(r"(?P<prefix>.*)layers\.\d+\.feed_forward\.experts\.\d+\.(gate|up|down)_proj\.")


def _by_table(index: Index, spec: Spec, source: Config) -> tuple[dict[str, View], Config]:
    architecture = ARCHITECTURES[spec.architecture]
    fitted = fit(spec, architecture.hf, architecture.start)
    if architecture.family == GPTJ.family:
        source = codegen.repacked_config(source, architecture.name)
    views = layout(fitted.held).pack(fitted.tensors(index.model.tensors))
    return views, config_for(fitted.held, source, index.tokenizer.ids)


def _as_named(model: Model) -> dict[str, View]:
    packed = set(model.packed.tensors.values() if model.packed else ())
    views = {name: whole(name, model.stored[name].shape) for name in sorted(model.stored.keys() - packed)}
    apart = {name: match for name in views if (match := _LLAMA4_EXPERT.match(name))}
    if not (apart and model.spec):
        return views
    prefix, by_table = next(iter(apart.values()))["prefix"], layout(model.spec).pack(model.tensors)
    fused = {prefix + bare(name): view for name, view in by_table.items() if ".experts." in name}
    return {name: view for name, view in views.items() if name not in apart} | fused


def _planned(model: Model, views: dict[str, View], config: Config, target: Target) -> list[Planned]:
    stays_wide, native = kept_in_float32(config, target.dtype), replace(target, dtype="native")
    tensors = []
    for name, view in views.items():
        if is_buffer := not model.is_whole and bool(_NOT_A_WEIGHT.search(name)):
            dtype = model.stored[view.pieces[0].tensor].dtype
        else:
            dtype = common_dtype(model, [view], native if stays_wide(name) else target, _HELD)
        tensors.append(Planned(name, dtype, view, verbatim=is_buffer))
    return tensors


def dtype_beside_quantised(model: Model, config: Config) -> str:
    """Of scales and of the tensors that stay as they are: the one that the source is loaded in."""
    stored = (Planned(name, tensor.dtype, View(tensor.shape)) for name, tensor in model.stored.items())
    dtype = loading_dtype(config, stored, "native")
    return dtype if dtype in FLOATS else "float32"


def _packed(model: Model) -> list[Planned]:
    """A quantised source's own tensors."""
    assert model.packed
    stored = ((name, key, model.stored[key]) for name, key in sorted(model.packed.tensors.items()))
    return [Planned(name, tensor.dtype, whole(key, tensor.shape), verbatim=True) for name, key, tensor in stored]


def write(index: Index, target: Target) -> Plan:
    model, config = index.model, json.loads(index.model.hf_config)
    spec = model.spec if target.format == "hf" or not model.spec else replace(model.spec, architecture=target.format)
    is_copy = spec is None or spec == model.spec
    dtype = dtype_beside_quantised(model, config) if target.dtype == FP8 else target.dtype
    notes: list[str] = []
    if model.packed and is_copy and dtype == "native":
        tensors, config = _packed(model), json.loads(model.packed.config)
    else:
        by_table = spec if model.is_whole or not is_copy else None
        views, config = _by_table(index, by_table, config) if by_table else (_as_named(model), config)
        tensors = _planned(model, views, config, replace(target, dtype=dtype))
    if target.dtype == FP8:
        tensors, settings, notes = fp8.quantised(index, config, tensors, dtype)
        config |= {"quantization_config": settings}
    weights, files = folder.shard(tensors, target.max_shard_size)
    config_file = dump_config(config, loading_dtype(config, tensors, dtype))
    return Plan(target, weights, {**files, folder.CONFIG: config_file}, notes)
