"""Reads a folder that mlx-lm wrote. One of an architecture that has no entry here is left to `hf`."""

import json
from pathlib import Path

from msgspec.structs import replace

from ckptflow.bindings import UnhandledError
from ckptflow.containers.safetensors import writer_of
from ckptflow.containers.state_dict import bare
from ckptflow.formats.base import Claim, canonical_tensors, family_of
from ckptflow.formats.hf import folder
from ckptflow.formats.hf.config import token_ids
from ckptflow.formats.hf.reading import TEXT_ONLY, architecture_of
from ckptflow.formats.mlx.model_files import MODEL_FILES
from ckptflow.formats.stating import read_whole_spec
from ckptflow.plan.index import Model
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.settings import Overrides

TEXT_TOWER = "language_model."


def claim(listing: Listing, named: str | None) -> Claim | None:
    """The files are named as Hugging Face's are. A key of the config or a mark in the weights tells them apart."""
    if not (found := folder.claim(listing, named)) or not found.weights[0].endswith(".safetensors"):
        return None
    config = folder.read_config(listing.fetch(folder.CONFIG))
    try:
        architecture, _ = architecture_of(config | {"model_type": str(config.get("model_type"))})
    except UnhandledError:
        return None
    if architecture.name not in MODEL_FILES:
        return None
    return found if config.get("quantization") or writer_of(listing.fetch(found.weights[0])) == "mlx" else None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path, contents = Path(checkpoint.configs[folder.CONFIG]), folder.read_source(checkpoint)
    architecture, config = architecture_of(contents.config)
    model_file, stored = MODEL_FILES[architecture.name], contents.tensors
    spec = read_whole_spec(path, model_file.source_binding, config, model_file.architecture.start)
    tower = TEXT_TOWER if any(name.startswith(TEXT_TOWER) for name in stored) else ""
    names = {bare(name.removeprefix(tower)): name for name in stored if name.startswith(tower)}
    has_other_towers, unused = len(names) < len(stored), model_file.source_binding.left_patterns(spec)
    left = {key: note for key in names for pattern, note in unused if pattern.fullmatch(key)}
    names = {key: name for key, name in names.items() if key not in left}
    # Several model files tie the head unless the config says not to, or if none is stored.
    has_head = not names.keys().isdisjoint(("lm_head.weight", "embed_out.weight"))
    said_to_be_tied = spec.tied and has_head
    spec = replace(spec, tied=not has_head and (spec.tied or "tie_word_embeddings" not in config))
    tensors = canonical_tensors(path.parent, model_file.layout(spec), stored, names=names)
    dtypes = {key: contents.config[key] for key in ("dtype", "torch_dtype") if key in contents.config}
    return Model(
        "mlx",
        spec,
        stored,
        tensors,
        token_ids(config, spec.vocab),
        json.dumps(dtypes | config),
        description=family_of(spec),
        may_be_tied=said_to_be_tied,
        said_to_be_tied=said_to_be_tied,
        notes=[*contents.notes, *[TEXT_ONLY] * has_other_towers, *filter(None, dict.fromkeys(left.values()))],
    )
