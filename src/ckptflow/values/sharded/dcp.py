"""A torch.distributed checkpoint's chunks as rectangles of rows and columns."""

from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from math import prod
from operator import mul
from pathlib import Path

from ckptflow.containers import dcp
from ckptflow.containers.stored import Stored, as_matrix, damaged, row_major
from ckptflow.errors import InputError
from ckptflow.values.listings import DCP_METADATA
from ckptflow.values.tensors import Joined, Part, Tensor


def _parts(shape: tuple[int, ...], corner: tuple[int, ...], chunk: Stored) -> Iterator[Part]:
    if len(shape) == 1:
        yield Part(chunk, corner[0])
        return
    steps = row_major(shape[:-1])
    top = sum(map(mul, corner, steps))
    if chunk.shape[1:-1] == shape[1:-1]:
        yield Part(chunk, top, corner[-1])
        return
    for index in product(*map(range, chunk.shape[:-2])):  # a stack that is cut within each matrix
        matrix = chunk.strided(chunk.shape[-2:], chunk.strides[-2:], sum(map(mul, index, chunk.strides)))
        yield Part(matrix, top + sum(map(mul, index, steps)), corner[-1])


def _first_gap(shape: tuple[int, ...], parts: list[Part]) -> int | None:
    """The first row that the parts do not cover exactly once."""
    height, width = as_matrix(shape)
    boxes = sorted((part.top, part.left, *as_matrix(part.tensor.shape)) for part in parts)
    edges = sorted({0, height, *(edge for top, _, rows, _ in boxes for edge in (top, top + rows))})
    active: list[tuple[int, int, int]] = []
    for row, _ in pairwise(edges):
        active = [box for box in active if box[2] > row]
        while boxes and boxes[0][0] == row:
            _, left, rows, columns = boxes.pop(0)
            active.append((left, left + columns, row + rows))
        active.sort()
        if row >= height or [0, *(box[1] for box in active)] != [*(box[0] for box in active), width]:
            return row
    return None


def _joined(path: Path, name: str, tensor: dcp.Chunked) -> Tensor:
    shape, chunks = tensor
    if len(chunks) == 1 and chunks[0][1].shape == shape:
        return chunks[0][1]
    if not shape or any(len(corner) != len(shape) or len(chunk.shape) != len(shape) for corner, chunk in chunks):
        raise damaged(path, f"the chunks of {name} do not fit its shape")
    parts = [part for corner, chunk in chunks for part in _parts(shape, corner, chunk)]
    if (row := _first_gap(shape, parts)) is not None:
        raise InputError(
            f"{path}: a chunk of {name} is missing or repeated at row {row:,}; save again, with every rank taking part"
        )
    return Joined(shape, tuple(parts))


def read_tensors(files: Mapping[str, Path]) -> dict[str, Tensor]:
    if not (path := files.get(DCP_METADATA)):
        raise InputError(
            f"{min(files.values()).parent}: the hidden file {DCP_METADATA} is missing, so the save is unfinished "
            "or was copied with `*`; restore that file"
        )
    found = dcp.read_tensors(path, files)
    return {name: _joined(path, name, tensor) for name, tensor in found.items() if prod(tensor.shape)}
