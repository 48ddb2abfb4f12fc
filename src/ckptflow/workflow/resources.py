"""What each job asks a scheduler for, from the model's size. Memory and time grow with each attempt."""

from collections.abc import Callable
from math import ceil
from typing import Any

import msgspec

from ckptflow.plan.index import Index
from ckptflow.records.documents import read_record
from ckptflow.workflow.places import ModelPlaces

_MIB = 1 << 20
_SAVE_MIB, _VERIFY_MIB = 768, 1024  # the documented bounds, and room for the interpreter that starts the job
_VALUES_PER_MINUTE = {"save": 1e9, "verify": 3e8}  # what a slow shared file system still manages


class Size(msgspec.Struct, frozen=True):
    values: int = 0
    layer_values: int = 0


def size_of(index: Index) -> Size:
    return Size(index.model.values, index.model.largest_module_values)


def _size(wildcards: Any) -> Size:
    """Snakemake asks again once `load` has run."""
    path = ModelPlaces(wildcards.model).size
    return read_record(path, Size) if path.exists() else Size()


def threads(wildcards: Any) -> int:
    values = _size(wildcards).values
    return 1 if values < 5e7 else 2 if values < 5e8 else 4 if values < 2e10 else 8


def save_memory(wildcards: Any, attempt: int) -> int:
    return _SAVE_MIB * attempt


def verify_memory(wildcards: Any, attempt: int) -> int:
    """lit-llama's repeated K/V heads and padding can double a layer."""
    layer_bytes = 4 * _size(wildcards).layer_values * (2 if wildcards.format == "lit-llama" else 1)
    return (_VERIFY_MIB + ceil(layer_bytes / _MIB)) * attempt


def minutes(stage: str) -> Callable[[Any, int], int]:
    return lambda wildcards, attempt: (5 + ceil(_size(wildcards).values / _VALUES_PER_MINUTE[stage])) * attempt
