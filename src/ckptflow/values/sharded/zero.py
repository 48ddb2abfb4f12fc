"""DeepSpeed's ZeRO: each rank holds a slice of the float32 weights, flattened and laid end to end."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.containers.stored import Size, Sizes, Stored, damaged
from ckptflow.containers.torch_pickle import TorchFile
from ckptflow.containers.torch_zip import read_file
from ckptflow.errors import InputError, some
from ckptflow.records.documents import as_type
from ckptflow.values.listings import ZERO_FILE
from ckptflow.values.tensors import Joined, Part, Reshaped, Tensor

_SAME_SAVE = "take every file from the same save"


class _ModelStates(msgspec.Struct):
    module: dict[str, Any] | None = None
    param_shapes: list[dict[str, Sizes]] | None = None  # for each of the optimizer's groups
    buffer_names: list[str] = []
    shared_params: dict[str, str] = {}
    frozen_param_shapes: dict[str, Sizes] | None = None
    frozen_param_fragments: dict[str, Any] | None = None


class _Optimizer(msgspec.Struct):
    zero_stage: int
    partition_count: int | list[int]
    single_partition_of_fp32_groups: list[Any] = []  # stages 1 and 2
    fp32_flat_groups: list[Any] = []  # stage 3
    param_alignment_paddings: list[list[Size]] | None = None


class _OptimizerStates(msgspec.Struct):
    optimizer_state_dict: _Optimizer


class _Rank(NamedTuple):
    settings: _Optimizer
    groups: list[Stored]


def _open(path: Path) -> TorchFile:
    refuse_placeholder(path)
    return read_file(path)


def _vector(file: TorchFile, name: str, placeholder: object) -> Stored:
    if not (stored := file.tensor(name, placeholder)).is_row_major:
        raise damaged(file.path, f"{name} is not contiguous")
    return stored.strided([prod(stored.shape)])


def _read_rank(path: Path) -> _Rank:
    file = _open(path)
    settings = as_type(file.root, _OptimizerStates, path).optimizer_state_dict
    groups = settings.fp32_flat_groups if settings.zero_stage == 3 else settings.single_partition_of_fp32_groups
    return _Rank(settings, [_vector(file, "a group of weights", group) for group in groups])


def _slices(vectors: Sequence[Stored], start: int, count: int) -> Iterator[Stored]:
    """Of the vectors laid end to end."""
    for vector in vectors:
        first, stop = max(start, 0), min(start + count, vector.shape[0])
        if first < stop:
            yield vector.rows(first, stop - first)
        start -= vector.shape[0]


def _tensor(folder: Path, name: str, shape: tuple[int, ...], slices: Sequence[Stored]) -> Tensor:
    parts, top = [], 0
    for piece in _slices(slices, 0, prod(shape)):
        parts.append(Part(piece, top))
        top += piece.shape[0]
    if top < prod(shape):
        raise InputError(f"{folder}: the ranks hold {top:,} of the {prod(shape):,} values of {name}; {_SAME_SAVE}")
    return slices[0].strided(shape) if len(parts) == 1 else Reshaped(Joined((top,), tuple(parts)), shape)


def _stage_2(
    folder: Path, groups: list[dict[str, Sizes]], ranks: list[_Rank]
) -> Iterator[tuple[str, Sizes, list[Stored]]]:
    """A group is flattened first and then cut into one slice for each rank. Stage 1 is the same."""
    paddings, alignment = ranks[0].settings.param_alignment_paddings, 2 * len(ranks)
    if any(len(rank.groups) != len(groups) for rank in ranks) or (
        paddings and list(map(len, paddings)) != list(map(len, groups))
    ):
        raise InputError(f"{folder}: the files disagree about the optimizer's groups; {_SAME_SAVE}")
    for number, shapes in enumerate(groups):
        vectors, start = [rank.groups[number] for rank in ranks], 0
        for place, (name, shape) in enumerate(shapes.items()):
            yield name, shape, list(_slices(vectors, start, prod(shape)))
            start += prod(shape) + (paddings[number][place] if paddings else 0)
        if -start // alignment != -sum(vector.shape[0] for vector in vectors) // alignment:
            raise InputError(f"{folder}: the ranks hold more values than the model has; {_SAME_SAVE}")


def _stage_3(
    folder: Path, groups: list[dict[str, Sizes]], ranks: list[_Rank]
) -> Iterator[tuple[str, Sizes, list[Stored]]]:
    """Each parameter is cut into one slice for each rank, and padded to make them equal."""
    sizes = [(name, shape, -(-prod(shape) // len(ranks))) for shapes in groups for name, shape in shapes.items()]
    start, total = 0, sum(count for *_, count in sizes)
    if any(sum(group.shape[0] for group in rank.groups) != total for rank in ranks):
        raise InputError(f"{folder}: the ranks do not each hold their {total:,} values of the model; {_SAME_SAVE}")
    for name, shape, count in sizes:
        yield name, shape, [piece for rank in ranks for piece in _slices(rank.groups, start, count)]
        start += count


def _by_rank(files: Mapping[str, Path], kind: str) -> dict[int, Path]:
    found = {}
    for name, path in files.items():
        if (match := ZERO_FILE.fullmatch(name)) and match["kind"] == kind:
            if int(match["slice"]):
                raise InputError(
                    f"{path}: the model is split by tensor or pipeline parallelism; join it with its trainer's own tool"
                )
            found[int(match["rank"] or 0)] = path
    return found


def _in_order(folder: Path, paths: dict[int, Path], count: int, kind: str) -> list[Path]:
    if missing := [rank for rank in range(min(count, 1 << 20)) if rank not in paths]:
        raise InputError(
            f"{folder}: the *_{kind}_states.pt file of rank {some(missing)} is missing; "
            "copy it from the node that wrote it"
        )
    return [paths[rank] for rank in range(count)]


def read_tensors(files: Mapping[str, Path]) -> dict[str, Tensor]:
    folder = min(files.values()).parent
    model_paths, optimizer_paths = _by_rank(files, "model"), _by_rank(files, "optim")
    first = _open(*_in_order(folder, model_paths, 1, "model"))
    states = as_type(first.root, _ModelStates, first.path)
    if states.param_shapes is None:  # trained without ZeRO, so the file holds the whole model
        return dict(first.weights())
    settings = _read_rank(*_in_order(folder, optimizer_paths, 1, "optim")).settings
    counts = settings.partition_count
    count = max([1, *(counts if isinstance(counts, list) else [counts])])
    ranks = [_read_rank(path) for path in _in_order(folder, optimizer_paths, count, "optim")]
    if len(optimizer_paths) > count:
        raise InputError(f"{folder}: holds the files of {len(optimizer_paths)} ranks, not {count}; {_SAME_SAVE}")
    flattened = list((_stage_3 if settings.zero_stage == 3 else _stage_2)(folder, states.param_shapes, ranks))
    if frozen := states.frozen_param_shapes:
        paths = _in_order(folder, model_paths, count if settings.zero_stage == 3 else 1, "model")
        holders = [(file, as_type(file.root, _ModelStates, file.path)) for file in map(_open, paths)]
        flattened += [
            (name, shape, [_vector(file, name, (own.frozen_param_fragments or {}).get(name)) for file, own in holders])
            for name, shape in frozen.items()
        ]
    tensors = {name: _tensor(folder, name, shape, slices) for name, shape, slices in flattened if prod(shape)}
    tensors |= {name: first.tensor(name, t) for name, t in (states.module or {}).items() if name in states.buffer_names}
    return tensors | {name: tensors[other] for name, other in states.shared_params.items() if other in tensors}
