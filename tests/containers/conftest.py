from math import prod

import pytest
import torch

from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.stored import as_matrix
from ckptflow.engine.assembly import Assembler
from ckptflow.plan.view import whole
from ckptflow.values.reading import Reader


@pytest.fixture(scope="session")
def contents():
    """Each tensor's dtype, shape and row-major bytes: from torch tensors, or from a file as a conversion reads it."""

    def of_tensor(tensor):
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), bytes(flat.untyped_storage())

    def of(source, read=read_state_dict):
        if isinstance(source, dict):
            return {name: of_tensor(tensor) for name, tensor in source.items()}
        stored, found = read(source), {}
        with Reader(stored.values()) as reader:
            for name, tensor in stored.items():
                view, rows = whole(name, tensor.shape), range(as_matrix(tensor.shape)[0])
                data = Assembler(stored, reader).unrounded(view, rows)[0].tobytes() if prod(tensor.shape) else b""
                found[name] = (tensor.dtype, tensor.shape, data)
            reader.confirm_intact()
        return found

    return of
