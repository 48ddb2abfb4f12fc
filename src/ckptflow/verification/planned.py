"""The tensors of a plan before any rounding, made by the same code that made the result."""

from collections.abc import Mapping
from contextlib import ExitStack
from math import prod

import msgspec
import torch
from torch import Tensor

from ckptflow import values
from ckptflow.engine.assembly import Assembler
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.plan.view import View, whole
from ckptflow.values.reading import Reader
from ckptflow.verification.shaping import read_in_chunks
from ckptflow.verification.weight import BLOCK_VALUES, Weight, Weights


class _Unrounded(msgspec.Struct, frozen=True, gc=False):
    assembler: Assembler
    view: View

    def __call__(self, rows: range) -> Tensor:
        bits, dtype = self.assembler.unrounded(self.view, rows)
        return torch.from_numpy(bits).view(getattr(torch, dtype))


def _assembler(stack: ExitStack, stored: Mapping[str, values.Tensor]) -> Assembler:
    return Assembler(stored, stack.enter_context(Reader(stored.values())))


def planned_weights(stack: ExitStack, index: Index, plan: Plan) -> Weights:
    """Each has the dtype that it is bound for, while its rows come in the source's dtype or in float32."""
    assembler = _assembler(stack, index.model.stored)
    weights, is_merged = {}, bool(index.source.checkpoint.adapter)
    for tensor in plan.tensors:
        view = tensor.view
        is_computed = is_merged or any(piece.is_mapped for piece in view.pieces)
        weight = Weight(view.shape, tensor.dtype, _Unrounded(assembler, view), is_computed=is_computed)
        # The engine's chunks are larger than a block where each has to pass over a whole transposed tensor.
        if prod(view.shape) > BLOCK_VALUES and len((chunks := assembler.chunks(view))[0]) > len(next(weight.blocks())):
            weight = read_in_chunks(weight, chunks)
        weights[tensor.name] = weight
    return weights


def read_by_ckptflow(stack: ExitStack, stored: Mapping[str, values.Tensor]) -> Weights:
    assembler = _assembler(stack, stored)
    return {name: Weight(t.shape, t.dtype, _Unrounded(assembler, whole(name, t.shape))) for name, t in stored.items()}
