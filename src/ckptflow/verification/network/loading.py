"""Gives a checkpoint's tensors the names and shapes that transformers' loader would, without reading them."""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError, refusals_of_transformers
from ckptflow.verification.weight import Weight, Weights

Inputs = dict[str, list[Weight]]  # by the converter's source pattern


def _run(model: Any, converter: Any, name: str, patterns: list[str], *tensors: Tensor) -> dict[str, Tensor]:
    converter = deepcopy(converter)
    for pattern, tensor in zip(patterns, tensors, strict=True):
        converter.add_tensor(name, pattern, pattern, tensor)
    outputs = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}


def _by_transformers(model: Any, converter: Any, name: str, inputs: Inputs) -> Weights:
    weights = [weight for group in inputs.values() for weight in group]
    run = partial(_run, model, converter, name, [pattern for pattern, group in inputs.items() for _ in group])
    with refusals_of_transformers(f"transformers cannot make {name}"):
        outputs = run(*(torch.empty(weight.shape, device="meta") for weight in weights))
    return {
        key: shaping.derived(lambda *tensors, key=key: run(*tensors)[key], *weights, shape=tuple(output.shape))
        for key, output in outputs.items()
    }


def _converted(model: Any, converter: Any, name: str, inputs: Inputs, shape: tuple[int, ...]) -> Weights:
    """What is done to experts is done one expert at a time. transformers' own code does anything else."""
    groups = [inputs[pattern] for pattern in converter.source_patterns if pattern in inputs]
    match converter.operations:
        case [MergeModulelist(dim=0)] if len(groups) == 1:
            return {name: shaping.stacked(groups[0])}
        case [MergeModulelist(dim=0), Concatenate(dim=1)]:
            if len(set(map(len, groups))) != 1:
                raise MismatchError(f"some of the experts' tensors for {name} are missing")
            return {name: shaping.stacked(*groups)}
        case [Transpose(dim0=1, dim1=2) as op] if len(shape) == len(groups[0][0].shape) == 3:
            weight = groups[0][0]
            return {name: weight if op.check_dims and weight.shape == shape else shaping.transposed(weight)}
    return _by_transformers(model, converter, name, inputs)


def _tie(model: Any, loaded: Weights) -> None:
    """Where a checkpoint stores both tensors of a tied pair, transformers 5 uses each."""
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if shared := loaded.get(source) or loaded.get(target):
            loaded.setdefault(source, shared)
            loaded.setdefault(target, shared)


def load(model: Any, shapes: dict[str, tuple[int, ...]], weights: Weights) -> tuple[Weights, Weights]:
    """The weights for the model's tensors, which have these `shapes`; and those that it has no place for."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    loaded, extras = {}, {}
    pending: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(weights):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        if name not in shapes and key in shapes:
            name, pattern = key, None
        if name not in shapes:
            extras[key] = weights[key]
        elif pattern:
            pending[name][pattern].append(key)
        else:
            loaded[name] = weights[key]
    for name, keys in pending.items():
        inputs = {pattern: [weights[key] for key in sorted(keys[pattern], key=dot_natural_key)] for pattern in keys}
        loaded |= _converted(model, by_pattern[next(iter(inputs))], name, inputs, shapes[name])
    _tie(model, loaded)
    return loaded, extras
