"""A model's RoPE frequencies. They are kept in float64, since float32 rounding alone can pass their tolerance."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.network.building import fill_buffers


class Rope(NamedTuple):
    frequencies: Tensor  # one for each pair of dimensions
    gain: float
    module: nn.Module
    prefix: str  # of the module's attributes: empty, or a layer type and an underscore

    def distance(self, other: "Rope") -> float:
        """The largest relative difference. A pair that takes 10²⁰ positions to turn counts as not turning."""
        if self.frequencies.shape != other.frequencies.shape:
            return math.inf
        ratios = other.frequencies.clamp_min(1e-20) / self.frequencies.clamp_min(1e-20)
        return max([*(ratios - 1).abs().tolist(), abs(other.gain / self.gain - 1)])

    def install(self, frequencies: Tensor, gain: float) -> None:
        for name in ("inv_freq", "original_inv_freq"):
            if self.prefix + name in self.module._buffers:
                self.module._buffers[self.prefix + name] = frequencies.float()
        setattr(self.module, f"{self.prefix}attention_scaling", gain)


class _InFloat64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wider(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(wider, args), **{key: wider(value) for key, value in (kwargs or {}).items()})


def is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers)


def fill_ropes(owner: Any, module: nn.Module, divisors: Mapping[str, Tensor]) -> dict[str, Rope]:
    """By layer type, or under "" where all layers share one. `divisors` are by the same keys."""
    with _InFloat64():
        fill_buffers(owner, module, torch.float64)
    ropes = {}
    for name, buffer in list(module.named_buffers(recurse=False)):
        module._buffers[name] = buffer.float() if buffer.is_floating_point() else buffer
        if name.endswith("inv_freq") and "original" not in name:
            prefix = name.removesuffix("inv_freq")
            if (by := divisors.get(prefix[:-1])) is not None:
                if by.shape != buffer.shape:
                    raise MismatchError(f"there are {len(by)} RoPE divisors for {len(buffer)} frequencies")
                buffer = buffer / by
            ropes[prefix[:-1]] = Rope(buffer, getattr(module, f"{prefix}attention_scaling", 1.0), module, prefix)
    for rope in ropes.values():
        rope.install(rope.frequencies, rope.gain)
    return ropes
