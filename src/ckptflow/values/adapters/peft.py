"""PEFT's LoRA, in all its forms, as updates to the tensors of its base."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.values.adapters.base_model import BaseModel
from ckptflow.values.adapters.experts import ExpertsLora, add_experts
from ckptflow.values.adapters.peft_config import read_peft_config
from ckptflow.values.adapters.peft_file import PeftFile, ends_with_any
from ckptflow.values.adapters.peft_saved import follow_tie, replace_saved_tensors, replace_trained_tokens
from ckptflow.values.contents import Contents
from ckptflow.values.listings import PEFT_CONFIG, PEFT_WEIGHTS
from ckptflow.values.names import is_conv1d
from ckptflow.values.tensors import Update

_LAYER = re.compile(r"(.*?\.)(\d+)(\..+)")


def _add_matrix(adapter: PeftFile, base: BaseModel, module: str, a: Stored, b: Stored, scale: float) -> None:
    roles = adapter.loras[module]
    shape, product = base.tensors[name := base.require(f"{module}.weight")].shape, (b.shape[0], a.shape[1])
    is_transposed = "embedding_A" in roles or is_conv1d(module, base.config, adapter.config.fan_in_fan_out)
    if shape != (expected := product[::-1] if is_transposed else product):
        raise base.misfit(f"{name} is {list(shape)} there, not {list(expected)}")
    vectors = [roles[role] for role in ("magnitude_vector", "B.bias") if role in roles]
    if any(vector.shape != b.shape[:1] for vector in vectors):
        raise adapter.damaged(f"the magnitudes or the bias of {module} are not of length {b.shape[0]}")
    if magnitudes := roles.get("magnitude_vector"):
        base.rescale(name, magnitudes, by_columns=is_transposed)
    elif is_transposed:
        a, b = b.transposed(), a.transposed()
    base.update(name, Update(b, a, scale))
    if bias := roles.get("B.bias"):
        if not (name_of_bias := base.find(f"{module}.bias")):
            raise InputError(
                f"{adapter.path}: lora_bias gives {module} a bias, for which the base's layer has no place; "
                "such an adapter runs only unmerged"
            )
        base.update(name_of_bias, Update(bias, None, scale))


def _add_updates(adapter: PeftFile, base: BaseModel) -> None:
    experts = []
    for module, roles in adapter.loras.items():
        (a, b), target = adapter.matrices(module, roles), adapter.parameter(module) or module
        rank, scale = adapter.config.rank(target), adapter.config.scale(target)
        is_experts = target != module and not target.endswith(".weight")
        if a.shape[0] % rank if is_experts else a.shape[0] != rank:
            raise InputError(
                f"{adapter.path}: {target} has rank {a.shape[0]}, but {PEFT_CONFIG} says {rank}; "
                "take both files from the same save"
            )
        if is_experts:
            experts.append(ExpertsLora(target, a, b, rank, scale))
        else:
            _add_matrix(adapter, base, module, a, b, scale)
    add_experts(base, experts, tuple(map(int, re.findall(r"\d{1,4}", adapter.config.peft_version))))


def _refuse_bare_layers(adapter: PeftFile, base: BaseModel) -> None:
    """A deeper base of the same width takes every matrix that the adapter has, and is still another model."""
    config, fields = adapter.config, base.config | base.text_config
    depth = fields.get("num_hidden_layers") or fields.get("n_layer")
    if config.layers_to_transform is not None or config.exclude_modules or isinstance(config.target_modules, str):
        return
    stacks: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_LAYER.fullmatch, adapter.loras)):
        stacks[match[1]].add(int(match[2]))
    for match in filter(None, map(_LAYER.fullmatch, adapter.loras)):
        for layer in set(range(depth if isinstance(depth, int) and depth < 10_000 else 0)) - stacks[match[1]]:
            module = f"{match[1]}{layer}{match[3]}"
            if ends_with_any(module, config.target_modules) and base.find(f"{module}.weight"):
                raise base.misfit(f"{PEFT_CONFIG} targets {module}, but the adapter has nothing for that layer")


def merged(files: Mapping[str, str], contents: Contents) -> Contents:
    """`files` maps the names that `listings.find_adapter` gave to paths."""
    path = Path(next(files[name] for name in PEFT_WEIGHTS if name in files))
    adapter, base = PeftFile(path, read_peft_config(Path(files[PEFT_CONFIG]))), BaseModel(path, contents)
    for step in (follow_tie, replace_saved_tensors, replace_trained_tokens, _add_updates, _refuse_bare_layers):
        step(adapter, base)
    return base.contents()
