"""What a reading is given, what it returns, and how it renames tensors."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from torch import Tensor

from ckptflow.containers.state_dict import bare
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Overrides
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.files import Files
from ckptflow.verification.shaping import unpaired
from ckptflow.verification.weight import Weight, Weights

T = TypeVar("T")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Opening(NamedTuple):
    files: Files
    facts: Overrides  # what some formats do not record, as the source or the user gave it
    is_source: bool  # a source may have any wrapper's names; a result must have those that its program takes
    model_type: str | None = None  # for a source whose config.json states none


class Reading(NamedTuple):
    config: dict[str, Any]  # as in a config.json
    weights: Weights  # under any names that transformers loads
    rope_divisors: Mapping[str, Tensor] = {}  # of the frequencies: by layer type, or under "" for all layers
    adjust: Callable[[Any], None] | None = None  # changes transformers' model where no config key can


class Opened(NamedTuple):
    weights: Weights  # under the format's own names
    read: Callable[[Weights], Reading]  # is given the stored weights, and then the planned ones
    weighted: Collection[str] = ()  # the tensors that the files say an imatrix guided


def read_settings(path: str, kind: type[T]) -> T:
    """A config file as a struct that has the program's defaults."""
    stated = {key: value for key, value in read_mapping(Path(path)).items() if value is not None}
    try:
        return msgspec.convert(stated, kind, strict=False)
    except msgspec.ValidationError as error:
        raise MismatchError(f"{Path(path).name} does not fit its program: {error}") from error


def under_prefix(weights: Weights, prefix: str) -> Weights:
    """A source's weights as its program names them: all but the head under `prefix`."""
    return {("" if bare(name).startswith("lm_head") else prefix) + bare(name): w for name, w in weights.items()}


def renamed(weights: Weights, names: Mapping[str, str]) -> Weights:
    """`names` has {} for each number, and may leave out `.weight` and `.bias`. A name that it lacks is refused."""
    found = {}
    for name, weight in weights.items():
        pattern = _NUMBER.sub("{}", name)
        module, _, kind = pattern.rpartition(".")
        if pattern in names:
            new = names[pattern]
        elif module in names and kind in ("weight", "bias"):
            new = f"{names[module]}.{kind}"
        else:
            found[f"{name} (unknown to its program)"] = weight
            continue
        found[new.format(*_NUMBER.findall(name))] = weight
    return found


def in_layers(native: str, names: Mapping[str, str], prefix: str = "model.layers") -> dict[str, str]:
    """Rows for `renamed`, from the names within one layer."""
    return {f"{native}.{{}}.{old}": f"{prefix}.{{}}.{new}" for old, new in names.items()}


def changed(weights: Weights, pattern: str, change: Callable[[Weight], Weight]) -> Weights:
    """With `change` applied to each weight in whose name the regular expression is found."""
    return {name: change(weight) if re.search(pattern, name) else weight for name, weight in weights.items()}


def with_unpaired_rope(weights: Weights, head_size: int) -> Weights:
    """For a program whose RoPE turns neighbouring rows of Q and K. The names are already transformers'."""
    return changed(weights, r"self_attn\.[qk]_proj\.", lambda weight: unpaired(weight, head_size))


def llama_type(width: int, heads: int) -> dict[str, Any]:
    """transformers' LLaMA insists that the heads divide the width. Its Mistral computes the same, and does not."""
    return {"model_type": "mistral", "sliding_window": None} if width % heads else {"model_type": "llama"}


def llama3_rope(theta: float, factor: float, low: float = 1, high: float = 4, original: int = 8192) -> dict[str, Any]:
    scaling = {"factor": float(factor), "low_freq_factor": float(low), "high_freq_factor": float(high)}
    return {"rope_type": "llama3", "rope_theta": theta, "original_max_position_embeddings": original} | scaling


def required(weights: Weights, name: str) -> Weight:
    if name not in weights:
        raise MismatchError(f"tensors are missing: {name}")
    return weights[name]
