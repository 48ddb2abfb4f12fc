"""GGUF, as llama.cpp reads it."""

import shlex
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptflow.architectures import ARCHITECTURES, Architecture
from ckptflow.bindings import Binding
from ckptflow.bindings.fitting import fit
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.formats.base import Format, canonical_tensors, family_of, spec_of
from ckptflow.formats.gguf import keys
from ckptflow.formats.gguf.files import HELD_DTYPES, claim, plan_files, read_files
from ckptflow.formats.gguf.general import general_keys
from ckptflow.formats.gguf.tensors import layout, notes_on_left
from ckptflow.formats.gguf.tokenizer import export
from ckptflow.formats.stating import obstacles_to, read_whole_spec, with_plainest_architecture
from ckptflow.plan.index import Index, Model
from ckptflow.plan.output import Plan
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.spec import Settings, Spec
from ckptflow.values.leftovers import refuse_derived_weights

_BINDINGS = {name: found.gguf for name, found in ARCHITECTURES.items() if found.gguf}


def _read_as(architecture: Architecture, path: Path, metadata: dict[str, Any], stored: dict[str, Stored]) -> Spec:
    binding = _BINDINGS[architecture.name]
    spec = read_whole_spec(path, binding, keys.read_config(path, binding, metadata, stored), architecture.start)
    for row in binding.keys.values():
        if reason := next(row.obstacles(Settings.of(spec)), None):
            raise InputError(f"{path}: {reason}; convert the original model")
    return spec


def _read_spec(path: Path, metadata: dict[str, Any], stored: dict[str, Stored]) -> Spec:
    """One name of llama.cpp's can stand for several of transformers' classes."""
    name, specs, errors = metadata.get("general.architecture"), [], []
    for architecture in (ARCHITECTURES[key] for key, binding in _BINDINGS.items() if binding.name == name):
        try:
            specs.append(_read_as(architecture, path, metadata, stored))
        except InputError as error:
            errors.append(error)
    if specs:
        return with_plainest_architecture(specs)
    known = ", ".join(sorted({binding.name for binding in _BINDINGS.values()}))
    guide = "docs/adding-an-architecture.md shows how to add one"
    raise errors[0] if errors else InputError(f"{path}: unsupported architecture {name!r} ({guide}); known: {known}")


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path, metadata, stored = read_files(checkpoint)
    refuse_derived_weights(stored)
    spec = _read_spec(path, metadata, stored)
    binding = _BINDINGS[spec.architecture]
    weights = {name: stored[name] for name in sorted(stored.keys() - binding.key_names)}
    tensors = canonical_tensors(path, layout(spec, binding), weights)
    family, notes = family_of(spec), notes_on_left(spec, binding, stored)
    return Model("gguf", spec, dict(stored), tensors, description=family, may_be_tied=not spec.tied, notes=notes)


def obstacles(spec: Spec) -> list[str]:
    if binding := _BINDINGS.get(spec.architecture):
        return obstacles_to(spec, binding, ARCHITECTURES[spec.architecture].start)
    return [f"the model is of the {ARCHITECTURES[spec.architecture].family} family, which llama.cpp does not run"]


def write(index: Index, target: Target) -> Plan:
    spec = spec_of(index)
    binding: Binding = _BINDINGS[spec.architecture]
    fitted = fit(spec, binding, ARCHITECTURES[spec.architecture].start)
    metadata, derived = keys.split_config(binding, binding.write(spec))
    views = layout(fitted.held, binding).pack(fitted.tensors(index.model.tensors)) | derived
    general = general_keys(index, target, binding.name)
    plan = plan_files(index, target, views, general | metadata)
    return replace(
        plan, notes=[*binding.notes(spec), *plan.notes], pools=bool(general.get(f"{binding.name}.pooling_type"))
    )


def usage(location: str, manifest: Manifest) -> str:
    first = min(name for name in manifest.files if name.endswith(".gguf"))
    command = ["llama-embedding", "-p", "Hello"] if manifest.model.get("pools") else ["llama-cli"]
    return shlex.join([*command, "-m", f"{location}/{first}"])


FORMAT = Format("gguf", tuple(_BINDINGS), claim, read, obstacles, write, export, usage, dtypes=HELD_DTYPES)
