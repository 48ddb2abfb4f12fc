"""Finds a model's weights, and their plain names, among what training code saves around them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ckptflow.errors import InputError, some

T = TypeVar("T")

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")
_MAX_DEPTH = 3
_OPTIMIZER = re.compile(r"optim|^opt$")
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module)\.")
_DDP = re.compile(r"(?<![^.])module\.")
_OWNER = re.compile(r"^((model|transformer)\.)+")


def _groups(
    node: object, kind: type[T], keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], dict[str, T]]]:
    if not isinstance(node, dict) or id(node) in seen:  # a pickle can hold one dict in any number of places
        return
    seen.add(id(node))
    named = {key: value for key, value in node.items() if isinstance(key, str)}
    if tensors := {key: value for key, value in named.items() if isinstance(value, kind)}:
        yield keys, tensors
    if len(keys) < _MAX_DEPTH:
        for key in sorted(named, key=lambda key: key not in _USUAL_KEYS):
            if not _OPTIMIZER.search(key):
                yield from _groups(named[key], kind, (*keys, key), seen)


def find_weights(path: Path, root: object, kind: type[T]) -> dict[str, T]:
    """The one dict of tensors (instances of `kind`) that is the model."""
    groups = dict(_groups(root, kind, (), set()))
    if not groups:
        raise InputError(f"{path}: holds no weights; save the model's state_dict, not the model object or optimizer")
    largest = max(map(len, groups.values()))
    candidates = [keys for keys, tensors in groups.items() if 2 * len(tensors) > largest]
    candidates = [keys for keys in candidates if all(key in _USUAL_KEYS for key in keys)] or candidates
    if len(candidates) > 1:
        places = some(".".join(keys) or "the top level" for keys in candidates)
        raise InputError(f"{path}: holds several sets of weights ({places}); save the one you mean on its own")
    return groups[candidates[0]]


def unwrapped(name: str) -> str:
    """Without the marks of torch.compile, DDP, FSDP, Fabric and activation checkpointing."""
    return _DDP.sub("", _WRAPPER.sub("", name))


def without_wrappers(tensors: Mapping[str, T]) -> dict[str, T]:
    """For an unknown architecture, whose own word `module` may be, unless every name has it."""
    plain = {_WRAPPER.sub("", name): tensor for name, tensor in tensors.items()}
    while plain and all(_DDP.search(name) for name in plain):
        plain = {_DDP.sub("", name, count=1): tensor for name, tensor in plain.items()}
    return plain if len(plain) == len(tensors) else dict(tensors)


def bare(name: str) -> str:
    """Also without `model.` or `transformer.` in front, which depends on the class that saved it."""
    return _OWNER.sub("", unwrapped(name))


def by_bare_name(where: object, tensors: Mapping[str, object]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in tensors:
        if names.setdefault(bare(name), name) != name:
            raise InputError(f"{where}: holds both {names[bare(name)]} and {name}; remove the one you do not mean")
    return names
