"""Plans a folder as `mlx_lm.convert` would write it."""

import json
import re

from msgspec.structs import replace

from ckptflow.bindings.fitting import Fit, fit
from ckptflow.bindings.keys import Config, recorded
from ckptflow.containers.dtypes import FLOATS
from ckptflow.encodings.entries import AFFINE_BITS, AFFINE_GROUP
from ckptflow.errors import RefusalError
from ckptflow.formats.base import spec_of
from ckptflow.formats.hf import codegen, folder
from ckptflow.formats.hf.config import config_for, dump_config, loading_dtype
from ckptflow.formats.hf.writing import dtype_beside_quantised
from ckptflow.formats.mlx.model_file import ModelFile
from ckptflow.formats.mlx.model_files import MODEL_FILES
from ckptflow.formats.mlx.reading import TEXT_TOWER
from ckptflow.formats.mlx.rope import for_both_programs
from ckptflow.plan.index import Index, Model
from ckptflow.plan.output import Plan, Planned
from ckptflow.plan.precision import common_dtype, notes_on_rounding_twice
from ckptflow.plan.view import View
from ckptflow.records.settings import Target
from ckptflow.spec.settings import changed

# No other key of the source's config is carried: mlx-lm obeys some, such as `layer_types`, that a class ignores.
_ABOUT_TOKENS = re.compile(r".*_token_id|tokenizer_class|transformers_version")
_NEVER_CAST = (".A_log", ".e_score_correction_bias")  # mlx-lm uses them in float32


def _config(index: Index, model_file: ModelFile, fitted: Fit, source: Config) -> Config:
    """It says the same to transformers and to mlx-lm."""
    held, wanted = fitted.held, fitted.wanted
    source = codegen.repacked_config(source, held.architecture)
    carried = {key: value for key, value in source.items() if _ABOUT_TOKENS.fullmatch(key) or key == "model_type"}
    # Where mlx-lm has no window, the source's hides nothing, but transformers' class may need to be given it.
    windowed = changed(held, {"attention.window": wanted.attention.window, "layer_types": wanted.layer_types})
    config = config_for(windowed, carried, index.tokenizer.ids) | recorded(model_file.binding.write(held))
    config = for_both_programs(config)
    if not model_file.is_wrapped:
        return config
    shared = {key: value for key, value in config.items() if _ABOUT_TOKENS.fullmatch(key)}
    return shared | {"model_type": next(iter(model_file.architecture.wrappers)), "text_config": config}


def _in_floats(model: Model, views: dict[str, View], target: Target) -> list[Planned]:
    native = replace(target, dtype="native")
    return [
        Planned(name, common_dtype(model, [view], native if name.endswith(_NEVER_CAST) else target, FLOATS), view)
        for name, view in views.items()
    ]


def _note_on_mixed_dtypes(tensors: list[Planned]) -> list[str]:
    if len({tensor.dtype for tensor in tensors if not tensor.name.endswith(_NEVER_CAST)}) == 1:
        return []
    return ["`native` gives several dtypes here, so mlx-lm computes in float32; bfloat16 or float16 runs faster"]


def _module(tensor: Planned) -> str:
    return tensor.name.removesuffix(".weight")


def _is_among(pattern: str, tensor: Planned) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", _module(tensor)) is not None


def _quantised(
    index: Index, model_file: ModelFile, tensors: list[Planned], asked: str
) -> tuple[list[Planned], Config, list[str]]:
    """The tensors with their matrices quantised, the config's keys for that, and notes."""
    matrices = [t for t in tensors if t.view.shape[1:] and _module(t) != t.name]
    matrices = [tensor for tensor in matrices if not _is_among(model_file.unquantised, tensor)]
    chosen = {
        t.name: replace(t, dtype="8bit" if _is_among(model_file.eight_bits, t) else asked, scale_dtype=t.dtype)
        for t in matrices
        if t.view.shape[-1] % AFFINE_GROUP == 0
    }
    why = f"their rows are not a multiple of {AFFINE_GROUP} long"
    if not chosen:
        raise RefusalError(
            f"{index.source.checkpoint.place}: no matrix can be {asked}, as {why}; ask for a float dtype"
        )
    notes = notes_on_rounding_twice(index.model, chosen.values())
    if left := len(matrices) - len(chosen):
        notes.append(f"{left} of {len(matrices)} matrices stay in {matrices[0].dtype}, as {why}")
    settings: Config = {"group_size": AFFINE_GROUP, "bits": AFFINE_BITS[asked], "mode": "affine"}
    for tensor in chosen.values():
        if _is_among(model_file.eight_bits, tensor):
            settings[_module(tensor)] = {"group_size": AFFINE_GROUP, "bits": 8}
    keys = {"quantization": settings, "quantization_config": settings}  # the Hub reads the second
    return [chosen.get(tensor.name, tensor) for tensor in tensors], keys, notes


def write(index: Index, target: Target) -> Plan:
    model, source = index.model, json.loads(index.model.hf_config)
    model_file = MODEL_FILES[spec_of(index).architecture]
    binding, architecture = model_file.binding, model_file.architecture
    fitted = fit(replace(spec_of(index), architecture=architecture.name), binding, architecture.start)
    views = model_file.layout(fitted.held).pack(fitted.tensors(model.tensors))
    views = {TEXT_TOWER * model_file.is_wrapped + name: view for name, view in views.items()}
    config, notes = _config(index, model_file, fitted, source), binding.notes(fitted.held)
    dtype = dtype_beside_quantised(model, source) if target.dtype in AFFINE_BITS else target.dtype
    tensors = _in_floats(model, views, replace(target, dtype=dtype))
    notes += _note_on_mixed_dtypes(tensors)
    if target.dtype in AFFINE_BITS:
        tensors, keys, on_quantising = _quantised(index, model_file, tensors, target.dtype)
        config, notes = config | keys, notes + on_quantising
    weights, files = folder.shard(tensors, target.max_shard_size)
    weights = [replace(file, metadata={"format": "mlx"}) for file in weights]
    config_file = dump_config(config, loading_dtype(source, tensors, dtype))
    return Plan(target, weights, {**files, folder.CONFIG: config_file}, notes)
