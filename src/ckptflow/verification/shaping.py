"""New weights made of others, without reading anything until rows are asked for."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain
from math import prod
from threading import RLock

import msgspec
import torch
from torch import Tensor

from ckptflow.containers.stored import as_matrix
from ckptflow.verification.errors import MismatchError, NotRunnableError
from ckptflow.verification.weight import Weight, rows_of

MOST_VALUES_AT_ONCE = 1 << 28  # more than any one matrix of a layer or an expert has
_deriving = RLock()
_held: dict[object, Tensor] = {}  # the last two tensors that had to be made whole, since a comparison reads two


def _made_of(parts: Sequence[Weight], shape: Sequence[int], values: Callable[[range], Tensor]) -> Weight:
    is_plain = all(part.dtype == parts[0].dtype and not part.decode for part in parts)
    is_computed = any(part.is_computed for part in parts)
    return Weight(tuple(shape), parts[0].dtype if is_plain else "float32", values, is_computed=is_computed)


def _misfit(*weights: Weight) -> MismatchError:
    shapes = " and ".join(dict.fromkeys(str(list(weight.shape)) for weight in weights))
    return MismatchError(f"the config does not fit the tensors of shape {shapes}")


def zeros(*shape: int) -> Weight:
    return Weight(shape, "float32", lambda rows: torch.zeros(len(rows), as_matrix(shape)[1]))


def rows_between(weight: Weight, start: int, stop: int) -> Weight:
    if not 0 <= start <= stop <= as_matrix(weight.shape)[0]:
        raise _misfit(weight)

    def shifted(rows: range) -> range:
        return range(start + rows.start, start + rows.stop)

    part = _made_of([weight], (stop - start, *weight.shape[1:][-1:]), lambda rows: weight.values(shifted(rows)))
    if multiply := weight.multiply:
        return part._replace(multiply=lambda inputs, rows: multiply(inputs, shifted(rows)))
    return part


def split(weight: Weight, *heights: int) -> list[Weight]:
    """A fused matrix or bias, as its parts."""
    if sum(heights) != weight.shape[0]:
        raise _misfit(weight)
    return [rows_between(weight, stop - n, stop) for n, stop in zip(heights, accumulate(heights), strict=True)]


def expert(weight: Weight, index: int) -> Weight:
    """One matrix of a tensor that has three axes."""
    if isinstance(weight.raw, _Joined) and all(part.shape == weight.shape[1:] for part in weight.raw.parts):
        return weight.raw.parts[index]
    return rows_between(weight, index * weight.shape[1], (index + 1) * weight.shape[1])


def experts(weight: Weight) -> list[Weight]:
    return [expert(weight, index) for index in range(weight.shape[0])]


class _Joined(msgspec.Struct, frozen=True, eq=False):
    parts: Sequence[Weight]
    tops: Sequence[int]

    def __call__(self, rows: range) -> Tensor:
        tops = self.tops
        blocks = [
            self.parts[n].values(range(max(rows.start - tops[n], 0), min(rows.stop, tops[n + 1]) - tops[n]))
            for n in range(bisect_right(tops, rows.start) - 1, bisect_right(tops, rows.stop - 1))
        ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)


def _joined(parts: Sequence[Weight], shape: Sequence[int]) -> Weight:
    tops = array("q", accumulate((as_matrix(part.shape)[0] for part in parts), initial=0))
    return _made_of(parts, shape, _Joined(parts, tops))


def concatenated(parts: Sequence[Weight]) -> Weight:
    """One below another."""
    if len({part.shape[1:] for part in parts}) != 1:
        raise _misfit(*parts)
    return _joined(parts, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))


def stacked(*groups: Sequence[Weight]) -> Weight:
    """Along a new first axis, as experts are. An expert is its part of each group, one below another."""
    firsts = [group[0] for group in groups]
    if len(set(map(len, groups))) != 1 or any(len({part.shape for part in group}) != 1 for group in groups):
        raise _misfit(*chain(*groups))
    parts, shape = list(chain(*zip(*groups, strict=True))), concatenated(firsts).shape
    if len(shape) == 1:
        return reshaped(concatenated(parts), len(groups[0]), *shape)
    return _joined(parts, (len(groups[0]), *shape))


def fused_experts(*tensors: Weight) -> Weight:
    """Each expert's matrices one below another, as transformers holds the gate and up projections."""
    if any(len(tensor.shape) != 3 for tensor in tensors):
        raise _misfit(*tensors)
    return stacked(*map(experts, tensors))


def side_by_side(parts: Sequence[Weight]) -> Weight:
    if len({part.shape[:-1] for part in parts}) != 1:
        raise _misfit(*parts)
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return _made_of(parts, shape, lambda rows: torch.cat([part.values(rows) for part in parts], dim=1))


def picked_rows(weight: Weight, wanted: Tensor) -> Tensor:
    """Reads each run of neighbouring rows once."""
    rows, places = wanted.unique(return_inverse=True)
    runs = rows.tensor_split((rows.diff() > 1).nonzero()[:, 0] + 1)
    blocks = [weight.values(range(int(run[0]), int(run[-1]) + 1)) for run in runs]
    return (blocks[0] if len(blocks) == 1 else torch.cat(blocks)).index_select(0, places)


def _order(weight: Weight, count: int, arrange: Callable[[Tensor], Tensor]) -> Tensor:
    try:
        return arrange(torch.arange(count)).flatten()
    except RuntimeError as error:  # the sizes that `arrange` has from the config do not divide `count`
        raise _misfit(weight) from error


def reordered(weight: Weight, arrange: Callable[[Tensor], Tensor]) -> Weight:
    """A matrix or bias whose rows are those that `arrange` makes of the row numbers, once flattened."""
    order = _order(weight, weight.shape[0], arrange)
    shape = (len(order), *weight.shape[1:])
    return _made_of([weight], shape, lambda rows: picked_rows(weight, order[rows.start : rows.stop]))


def columns_reordered(weight: Weight, arrange: Callable[[Tensor], Tensor]) -> Weight:
    order = _order(weight, weight.shape[-1], arrange)
    return _made_of([weight], (*weight.shape[:-1], len(order)), lambda rows: weight.values(rows)[:, order])


def unpaired(weight: Weight, head_size: int) -> Weight:
    """Q or K of a program whose RoPE turns neighbouring rows, for transformers, which turns rows half a head apart."""
    return reordered(weight, lambda rows: rows.view(-1, head_size // 2, 2).transpose(1, 2))


def mapped(weight: Weight, function: Callable[[Tensor], Tensor]) -> Weight:
    """`function` of each value, computed in float64."""
    return Weight(
        weight.shape, "float32", lambda rows: function(weight.values(rows).double()).float(), is_computed=True
    )


def _rows_of_whole(key: object, make: Callable[[], Tensor], rows: range) -> Tensor:
    with _deriving:
        if key not in _held:
            for old in list(_held)[:-1]:
                del _held[old]
            _held[key] = make()
        return rows_of(_held[key], rows)


def _derived_rows(function: Callable[..., Tensor], weights: tuple[Weight, ...], rows: range) -> Tensor:
    if sum(prod(weight.shape) for weight in weights) > MOST_VALUES_AT_ONCE:
        raise NotRunnableError("transformers rearranges a tensor that is too large to hold at once")
    return _rows_of_whole((function, weights), lambda: function(*(each.read() for each in weights)).contiguous(), rows)


def derived(function: Callable[..., Tensor], *weights: Weight, shape: Sequence[int] | None = None) -> Weight:
    """Any function of whole float32 tensors. They are held at once, so apply it to experts one by one."""
    try:
        shape = shape or function(*(torch.empty(weight.shape, device="meta") for weight in weights)).shape
    except (RuntimeError, IndexError) as error:
        raise _misfit(*weights) from error
    return _made_of(weights, shape, partial(_derived_rows, function, weights))._replace(dtype="float32")


def read_in_chunks(weight: Weight, chunks: Sequence[range]) -> Weight:
    """For a weight of which a few rows cost as much to read as a whole chunk. Its dtype stays as it is."""

    def held(chunk: range) -> Weight:
        rows = partial(_rows_of_whole, (weight, chunk), partial(weight.raw, chunk))
        return Weight((len(chunk), as_matrix(weight.shape)[1]), weight.dtype, rows)

    return weight._replace(raw=concatenated(list(map(held, chunks))).raw)


def forget_derived() -> None:
    _held.clear()


def reshaped(weight: Weight, *shape: int) -> Weight:
    if prod(shape) != prod(weight.shape):
        raise _misfit(weight)
    if as_matrix(shape) == as_matrix(weight.shape):
        return weight._replace(shape=shape)
    return derived(lambda values: values.reshape(shape), weight, shape=shape)


class _Transposed(msgspec.Struct, frozen=True, eq=False):
    base: Weight

    def _whole(self) -> Tensor:
        dtype = self.base.values(range(1)).dtype
        whole = torch.empty(self.base.shape[::-1], dtype=dtype)
        for rows in self.base.blocks():
            if (block := self.base.values(rows)).dtype != whole.dtype:  # it is joined from parts of several dtypes
                whole = whole.float()
            whole[:, rows.start : rows.stop] = block.T
        return whole

    def __call__(self, rows: range) -> Tensor:
        return _rows_of_whole(self, self._whole, rows)


def transposed(weight: Weight) -> Weight:
    """A matrix, or each expert's. Asking for its rows holds the whole matrix, which `untransposed` can avoid."""
    if len(weight.shape) == 3:
        return stacked([transposed(matrix) for matrix in experts(weight)])
    if len(weight.shape) != 2:
        raise _misfit(weight)
    return _made_of([weight], weight.shape[::-1], _Transposed(weight))


def untransposed(*weights: Weight) -> list[Weight]:
    """What they are the transposes of; empty unless each is one."""
    bases = [weight.raw.base for weight in weights if isinstance(weight.raw, _Transposed)]
    return bases if len(bases) == len(weights) else []


def alternating(gate: Weight, up: Weight) -> Weight:
    """The experts' gate and up projections, or their biases, with the outputs of the two in turn."""

    def order(rows: Tensor) -> Tensor:
        return rows.view(2, -1).T

    if len(gate.shape) == 2:
        return columns_reordered(side_by_side([gate, up]), order)
    return stacked([reordered(both, order) for both in experts(fused_experts(gate, up))])


def latent_heads(keys: Weight, values: Weight) -> Weight:
    """Latent attention's `kv_b_proj`, from two matrices for each head, of which the keys' is transposed."""
    heads = fused_experts(transposed(keys), values)
    return reshaped(heads, *as_matrix(heads.shape))


def depthwise(kernels: Weight) -> Weight:
    """A convolution's kernels, one in each row, with the axis that torch has for their single input channel."""
    return reshaped(kernels, kernels.shape[0], 1, kernels.shape[-1])
