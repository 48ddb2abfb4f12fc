"""Decides for each other file of a source whether it may travel, need not, or is left and named."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import InputError
from ckptflow.formats.embedders import MODULES, read_modules
from ckptflow.records.checkpoint import Listing, NotCachedError
from ckptflow.records.manifest import MANIFEST, read_manifest
from ckptflow.tokenizer import is_tokenizer_file

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|npz|lora|adapter)")

_HOUSEKEEPING = re.compile(
    r"(.*/)?(\.(git\w*|cache|huggingface|DS_Store|ipynb_checkpoints|snakemake|.*ckptflow.*|_[^/]*|nfs\w+)|__pycache__"
    r"|__MACOSX|Thumbs\.db|ckptflow\.lock|checklist\.chk)(/.*)?"
)
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|sampler|dl_state_dict)[\w.-]*\.(pth?|bin|safetensors)"
    r"|(random_states|custom_checkpoint)_\d+\.pkl|optimizer(_\d+)?/.*"
    r"|(?!model_)(\w*_)?args\.(bin|pt|json)|trainer_(state|log)\.\w+|(all|train|eval|test|predict)_results\.json"
    r"|(.*/)?(\.metadata|.*\.distcp)"
    r"|hyperparameters\.yaml|latest|zero_to_fp32\.py|.*_(optim_states|model_states|debug_state)\.\w+|.*\.log"
    r"|(.*/)?events\.out\.tfevents\..*|(checkpoint-\d+|global_step\d+|step-\d+|runs|logs|results|wandb|mlruns)/.*"
)
_OTHER_COPY = re.compile(
    r"(onnx|openvino|coreml|original|metal)/.*|(config|params)\.json|model_config\.yaml|openvino_\w+\.\w+"
    r"|(?!.*mmproj).*\.(onnx(_data|\.data)?|h5|keras|msgpack|tflite|ot|mlmodel|mlpackage/.*|nemo|llamafile|gguf)"
    r"|((pytorch_|tf_|flax_|lit_)?model|consolidated|lit-llama)(_fsdp)?([.-](\d+|of|fp\d+|bf16|safetensors))*"
    r"\.(safetensors|bin|pth|ckpt[\w.-]*|(\w+\.)?index(\.\w+)?\.json)"
)
_ADAPTER = re.compile(r"adapter_(config\.json|model\.\w+)|.*\.(lora|adapter\w*)")
_DATA = re.compile(
    r".*\.(jsonl|parquet|arrow)(\.gz|\.zst)?|(data|datasets?)/.*|(train|valid|val|test|dev)(_\w*(data|set))?\.(json|[ct]sv|txt)"
)
_PRIVATE = re.compile(
    r"(.*/)?(\.[^/]*(/.*)?|(hf_)?token(\.txt)?|stored_tokens|id_(rsa|ecdsa|ed25519)|.*\.(pem|key|env)"
    r"|(secrets?|credentials)(\.\w+)?|kaggle\.json)"
)
# Among someone's downloads, drivers_license.jpg and notice_of_tax.txt are no model's.
_PLAINLY_LEGAL = re.compile(r"(?i:(model_)?(licen[cs]e|notice|copying|use_policy))([_.-][A-Z\d]+)*(\.(txt|md|base))*")


class Extras(NamedTuple):
    files: dict[str, str]  # name -> path
    left: dict[str, str]  # name -> why it travels to no format


def find_legal(listing: Listing, read: Mapping[str, str]) -> Extras:
    """Only the licences and notices, for a folder that may hold anything."""
    return _fetched(
        listing, filter(_PLAINLY_LEGAL.fullmatch, listing.legal) if listing.is_local else listing.legal, read
    )


def find_extras(listing: Listing, read: Mapping[str, str], weight_bytes: int) -> Extras:
    """`read` gives the paths of the files that the conversion reads, by name."""
    tree = {name: size for name, size in listing.tree.items() if name not in read and not is_tokenizer_file(name)}
    modules = read_modules(listing.fetch(MODULES)) if MODULES in tree else []
    module_folders = tuple(f"{folder}/" for module in modules if (folder := posixpath.normpath(module.path)) != ".")
    manifests = [name for name in tree if posixpath.basename(name) == MANIFEST and not _HOUSEKEEPING.fullmatch(name)]
    manifests = [name for name in manifests if _is_our_manifest(listing, name)]
    results = _folders_with(manifests, MANIFEST)  # as after `convert . -o out`
    models = tuple(
        folder
        for folder in _folders_with(tree, "config.json", "adapter_config.json", "params.json", "model_config.yaml")
        if any(name.startswith(folder) and _WEIGHTS.fullmatch(name) for name in tree)
    )

    def is_needless(name: str) -> bool:
        describes_result = MANIFEST in manifests and name in (MANIFEST, "Modelfile")  # the source is itself a result
        if describes_result or name.startswith(results) or _HOUSEKEEPING.fullmatch(name):
            return True
        if name.startswith(module_folders):
            return name.endswith("/pytorch_model.bin") and f"{posixpath.dirname(name)}/model.safetensors" in tree
        return bool(_TRAINING_STATE.fullmatch(name) or _OTHER_COPY.fullmatch(name))

    def reason_to_leave(name: str) -> str | None:
        if _PRIVATE.fullmatch(name):
            return "hidden or private"
        if name == MANIFEST:
            return "the result's own manifest has this name"
        if name.endswith("/"):
            return "too many files to be part of a model"
        if name.startswith(module_folders):
            return None
        if _ADAPTER.fullmatch(name):
            return "an adapter; name it as the source to merge it"
        if name.startswith(models):
            return "another model"
        if _WEIGHTS.fullmatch(name) and tree[name] >= 0.4 * weight_bytes:  # a copy in half the precision has 0.5
            return "large enough to be another copy of the weights"
        return "a data set" if _DATA.fullmatch(name) else None

    reasons = {name: reason_to_leave(name) for name in tree if name not in listing.legal and not is_needless(name)}
    found = _fetched(listing, [*listing.legal, *(name for name in reasons if not reasons[name])], read)
    if lost := [name for name in found.left if name.startswith(module_folders)]:
        raise InputError(f"{listing.label}: the model needs {lost[0]}, which is {found.left[lost[0]]}; restore it")
    for name, reason in reasons.items():
        if reason:
            found.left[next((folder for folder in models if name.startswith(folder)), name)] = reason
    return found


def _is_our_manifest(listing: Listing, name: str) -> bool:
    try:
        read_manifest(listing.fetch(name).parent)
    except (InputError, NotCachedError, OSError):
        return False
    return True


def _fetched(listing: Listing, names: Iterable[str], read: Mapping[str, str]) -> Extras:
    # In the Hub's cache every file is a link to where the weights lie. Any other link could publish a private file.
    homes = {Path(listing.label).resolve(), *(Path(path).resolve().parent for path in read.values())}
    found = Extras({}, {})
    for name in sorted(names):
        try:
            path = listing.fetch(name)
        except (InputError, NotCachedError) as error:
            found.left[name] = "not in the offline cache" if isinstance(error, NotCachedError) else "unreadable"
            continue
        if listing.is_local and not any(path.resolve().is_relative_to(home) for home in homes):
            found.left[name] = "a link that leads out of the folder"
        elif not os.access(path, os.R_OK):
            found.left[name] = "unreadable"
        else:
            found.files[name] = str(path)
    return found


def _folders_with(tree: Iterable[str], *names: str) -> tuple[str, ...]:
    parts = (name.rpartition("/") for name in tree)
    return tuple(sorted({f"{folder}/" for folder, _, file in parts if folder and file in names}))
