"""Reads a Hugging Face folder: by its architecture's declaration if that fits, and otherwise as it is."""

import json
import re
from pathlib import Path

from msgspec.structs import replace

from ckptflow.architectures import ARCHITECTURES, Architecture
from ckptflow.architectures.gptj import CODEGEN, GPTJ, packed_qkv
from ckptflow.bindings import Binding, UnhandledError
from ckptflow.bindings.keys import Config
from ckptflow.containers.state_dict import bare, by_bare_name, without_wrappers
from ckptflow.formats.base import canonical_tensors, family_of, whole_views
from ckptflow.formats.hf import codegen, folder
from ckptflow.formats.hf.config import class_name, token_ids, with_model_type
from ckptflow.formats.hf.loader import loader_of
from ckptflow.formats.hf.tensors import layout, usual_rows
from ckptflow.formats.stating import read_spec
from ckptflow.plan.index import OTHER_FAMILY, Model, Packed, Undeclared
from ckptflow.plan.layout import MismatchError
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.privacy import without_paths
from ckptflow.records.settings import Overrides
from ckptflow.spec import Spec
from ckptflow.spec.names import EMBEDDING, HEAD

_TEXT_TOWER = re.compile(r"^language_model\.(model\.)?|^(?=lm_head\.)")
TEXT_ONLY = "only the text model is converted; the source's vision and audio parts are not there"
_NO_HEAD = "the source is an embedding model with no output head, so the result's logits mean nothing"


def architecture_of(config: Config) -> tuple[Architecture, Config]:
    """The declaration, and the config of the model or of its text tower."""
    model_type, text = config["model_type"], config.get("text_config")
    if model_type in ARCHITECTURES:
        return ARCHITECTURES[model_type], config
    for found in ARCHITECTURES.values() if isinstance(text, dict) else ():
        if text and model_type in found.wrappers and text.get("model_type", found.name) == found.name:
            shared = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
            overruled = {key: config[key] for key in shared if config.get(key) is not None}
            return found, {**text, **overruled, **found.wrappers[model_type]}
    tower = f", with a text model of type {text.get('model_type')!r:.80}" if isinstance(text, dict) else ""
    guide = "docs/adding-an-architecture.md shows how to add one"
    raise UnhandledError(f"unsupported architecture: model_type is {model_type!r}{tower} ({guide})")


def _check_class(config: Config, architecture: Architecture, is_wrapped: bool) -> bool:
    """Whether the config names the architecture's own class for generating text. Raises for one with another head."""
    name = class_name(config)
    if "AutoModel" in str(config.get("auto_map")) and not architecture.ships_code:
        raise UnhandledError("auto_map names code of the checkpoint's own, which may change the model's function")
    if not name or architecture.hf.name.lower() in name.lower():
        return not is_wrapped
    if name.endswith("Model") or (is_wrapped and name.endswith(("ForConditionalGeneration", "ForCausalLM"))):
        return False
    raise UnhandledError(f"unsupported architecture: {name} is not a causal language model that we know")


def _table_names(
    where: object, model: Model, spec: Spec, binding: Binding, is_wrapped: bool
) -> tuple[dict[str, str], list[str]]:
    """The stored name for each bare name of the table, and a note for each kind of tensor that is left out."""
    patterns, names, left = binding.left_patterns(spec), {}, {}
    stored = by_bare_name(where, model.stored)
    has_towers = is_wrapped and any(key.startswith("language_model.") for key in stored)
    for key, name in stored.items():
        note = TEXT_ONLY if has_towers and not _TEXT_TOWER.match(key) else None
        key = _TEXT_TOWER.sub("", key)
        note = next((text for pattern, text in patterns if pattern.fullmatch(key)), note)
        if note is not None:
            left[note] = True
            continue
        for pattern, replacement in binding.renames.items():
            key = re.sub(pattern, replacement, key)
        names[key] = name
    return names, list(left)


def _bare_name_of(module: str, spec: Spec) -> str:
    rows = (*ARCHITECTURES[spec.architecture].hf.rows(spec), *usual_rows(spec))
    return bare(next(row.name for row in rows if row.holds == module).replace("*", "weight"))


def _declared(model: Model, checkpoint: Checkpoint, config: Config, overrides: Overrides) -> Model:
    path = Path(checkpoint.configs[folder.CONFIG])
    where = next(iter(checkpoint.weights.values())) if len(checkpoint.weights) == 1 else path.parent
    architecture, text = architecture_of(config)
    is_own_class = _check_class(config, architecture, text is not config)
    spec = read_spec(path, architecture.hf, text, architecture.start)
    names, left = _table_names(path.parent, model, spec, architecture.hf, text is not config)

    embedding, head = _bare_name_of(EMBEDDING, spec), _bare_name_of(HEAD, spec)
    stores_both = spec.tied and head in names and embedding in names
    if stores_both:
        spec = replace(spec, tied=False)
    elif spec.tied and head in names:
        names[embedding] = names.pop(head)
    elif not spec.tied and head not in names and "modules.json" in checkpoint.files:
        spec, left = replace(spec, tied=True), [*left, _NO_HEAD]

    parts = codegen.qkv_parts(checkpoint, config, overrides, spec.attention.heads) if architecture is CODEGEN else None
    table = layout(spec, *([packed_qkv(parts)] if parts else []), *architecture.hf.rows(spec))
    try:
        tensors = canonical_tensors(where, table, model.stored, model.tensors, names)
    except MismatchError as error:
        # transformers loads both of these with no weight missing. Only a class without a head saves bare names.
        is_headless = [bare(name) for name in error.missing] == [head]
        if error.unknown or (is_headless and (not is_own_class or names[embedding].count(".") == 1)):
            loader = loader_of(config, is_declared=False, has_head=not is_headless)
            return replace(model, undeclared=Undeclared(str(error), is_mismatch=True), description=loader)
        raise
    return replace(
        model,
        format=architecture.name if architecture.family == GPTJ.family else "hf",
        spec=spec,
        tensors=tensors,
        ids=token_ids(text, spec.vocab),
        description=family_of(spec) | loader_of(config, is_declared=True, has_head=_NO_HEAD not in left),
        is_whole=is_own_class and not left,
        left=list(filter(None, left)),
        unrecorded=Overrides(qkv_parts=parts),
        may_be_tied=stores_both,
        said_to_be_tied=stores_both,
    )


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    contents = folder.read_source(checkpoint)
    config, stored = with_model_type(contents.config), without_wrappers(contents.tensors)
    model = Model("hf", None, stored, whole_views(stored), token_ids(config, None), json.dumps(config))
    model = replace(model, notes=list(contents.notes))
    try:
        model = _declared(model, checkpoint, config, overrides)
    except UnhandledError as error:
        model = replace(model, undeclared=Undeclared(str(error)))
    if model.undeclared:
        reason = without_paths(model.undeclared.reason)
        loader = model.description or loader_of(config, is_declared=False)
        description = {"family": OTHER_FAMILY, "reason": reason} | loader
        model = replace(model, description=description, is_whole=False)
    if files := contents.quantised:
        keys = {name: f"{name} (as stored)" for name in files.tensors}
        packed = {key: files.tensors[name] for name, key in keys.items()}
        model = replace(model, stored=stored | packed, packed=Packed(json.dumps(files.config), keys))
    return model
