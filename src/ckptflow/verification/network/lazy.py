"""Parameters that hold no values. transformers computes with them as usual, and their rows are read as needed."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ckptflow.verification import shaping
from ckptflow.verification.errors import NotRunnableError
from ckptflow.verification.weight import Weight, Weights

_MOST_VALUES_WHOLE = 1 << 26  # for an operation that cannot go row by row


class Key(NamedTuple):
    name: str
    expert: int | None = None


Multiply = Callable[[Key, Tensor, Weight, bool], Tensor]  # as `Workers.multiply`, after the weight's key


class Binding:
    """What one model's lazy parameters stand for, and how they have been used."""

    multiply: Multiply

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.used: set[str] = set()
        self.tables: set[str] = set()  # of embeddings, of which a sample reads few rows


class LazyParameter(Tensor):
    binding: Binding
    key: Key
    _is_param = True  # so that it passes for an `nn.Parameter`

    def __new__(cls, binding: Binding, key: Key, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        parameter = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        parameter.binding, parameter.key = binding, key
        return parameter

    def weight(self) -> Weight:
        name, expert = self.key
        if name not in self.binding.weights:
            raise NotRunnableError(f"transformers needs {name}, which the checkpoint lacks")
        self.binding.used.add(name)
        weight = self.binding.weights[name]
        return weight if expert is None else shaping.expert(weight, expert)

    def whole(self) -> Tensor:
        weight = self.weight()
        if prod(weight.shape) > _MOST_VALUES_WHOLE:
            raise NotRunnableError(f"transformers needs all of {self.key.name} at once, which is too large to hold")
        return weight.read(self.dtype)

    def times(self, inputs: Tensor, *, transposed: bool) -> Tensor:
        outputs = self.binding.multiply(self.key, inputs.reshape(-1, inputs.shape[-1]), self.weight(), transposed)
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])

    def of_expert(self, index: int) -> "LazyParameter":
        return LazyParameter(self.binding, Key(self.key.name, index), tuple(self.shape[1:]), self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            by_rows, kwargs = _BY_ROWS.get(func), kwargs or {}
            found = by_rows(*args, **kwargs) if by_rows else None
            return func(*args, **kwargs) if found is None else found

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Every other operation that needs values gets the whole tensor."""
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotRunnableError(f"transformers changes {args[0].key.name} while it runs")
        args, kwargs = tree_map_only(LazyParameter, LazyParameter.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_lazy(tensor: object, axes: int) -> bool:
    return isinstance(tensor, LazyParameter) and tensor.ndim == axes


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if not _is_lazy(weight, 2) or input.shape[-1] != weight.shape[1]:
        return None
    outputs: Tensor = weight.times(input, transposed=False)
    return outputs if bias is None else outputs + bias


def _matmul(inputs: Tensor, weight: Any, **options: Any) -> Tensor | None:
    if options or not isinstance(weight, LazyParameter) or weight.shape[-2:-1] != inputs.shape[-1:]:
        return None
    if weight.ndim == inputs.ndim == 3 and weight.shape[0] == inputs.shape[0]:
        return torch.stack([weight.of_expert(n).times(rows, transposed=True) for n, rows in enumerate(inputs)])
    return weight.times(inputs, transposed=True) if weight.ndim == 2 else None


def _addmm(bias: Tensor, inputs: Tensor, weight: Any, **options: Any) -> Tensor | None:
    outputs = _matmul(inputs, weight, **options)
    return None if outputs is None else outputs + bias


def _embedding(ids: Tensor, table: Any, *unused: Any, **options: Any) -> Tensor | None:
    if not _is_lazy(table, 2) or not 0 <= ids.min() <= ids.max() < table.shape[0]:
        return None
    table.binding.tables.add(table.key.name)
    return shaping.picked_rows(table.weight(), ids.flatten()).float().view(*ids.shape, -1)


def _item(tensor: Any, index: Any) -> Tensor | None:
    is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
    return tensor.of_expert(int(index)) if is_one and _is_lazy(tensor, 3) else None


# Each returns None for a case that it leaves to torch.
_BY_ROWS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    Tensor.__getitem__: _item,
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__), _matmul),
}
