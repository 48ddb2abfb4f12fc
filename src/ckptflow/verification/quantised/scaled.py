"""MLX's affine levels and compressed-tensors' FP8, whose scales are entries of their own. Compared bit for bit."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.weight import Weight, Weights

_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_TIE = 1e-4  # in levels: as near to halfway as float32 can tell
_FP8_WEIGHTS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel", "dynamic": False}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


@dataclass(frozen=True)
class Affine:
    """Called, it gives the packed levels."""

    words: Weight
    scales: Weight
    biases: Weight
    bits: int
    group: int

    def __call__(self, rows: range) -> Tensor:
        return _bytes(self.words.raw(rows))

    def _levels(self, rows: range) -> Tensor:
        """A row is one stream of bits, lowest first."""
        stream = self(rows)
        if self.bits == 4:
            stream = torch.stack([stream & 15, stream >> 4], dim=-1)
        elif self.bits == 6:
            a, b, c = stream.view(-1, 3).T.contiguous()
            stream = torch.stack([a & 63, a >> 6 | (b & 15) << 2, b >> 4 | (c & 3) << 4, c >> 2], dim=-1)
        elif self.bits != 8:  # only other tools write these
            bits = np.unpackbits(stream.numpy(), bitorder="little").reshape(-1, self.bits)
            stream = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little"))
        return stream.view(len(rows), -1, self.group).float()

    def decode(self, rows: range) -> Tensor:
        return (
            self._levels(rows).mul_(self.scales.raw(rows)[..., None]).add_(self.biases.raw(rows)[..., None]).flatten(1)
        )

    def count_wrong(self, planned: Tensor, rows: range, *, foreign: bool) -> int:
        """On a GPU, MLX breaks ties upwards, and some versions count zero among the values."""
        values, top = planned.float().reshape(len(rows), -1, self.group), 2**self.bits - 1
        levels, stored_scales, stored_biases = self._levels(rows), self.scales.raw(rows), self.biases.raw(rows)
        low, largest = values.amin(dim=-1), values.amax(dim=-1)
        wrong, ways = torch.ones_like(low, dtype=torch.bool), [(largest, 0.0)]
        if foreign:
            ways += product((largest, largest.clamp(min=0)), (_TIE, -_TIE))
        for high, tie in ways:
            starts_low, step = low.abs() > high.abs(), ((high - low) / top).clamp(min=1e-7)
            edge, step = torch.where(starts_low, low, high), torch.where(starts_low, step, -step)
            count = (edge / step + tie).round()
            scales, biases = torch.where(count != 0, edge / count, step), torch.where(count != 0, edge, 0)
            exact = (values - biases[..., None]).div_(scales[..., None]).clamp_(0, top)
            differs = (exact if tie else exact.round_()).sub_(levels).abs_().amax(dim=-1) > 0.5 + _TIE
            differs |= (scales.to(stored_scales.dtype) != stored_scales) | (
                biases.to(stored_biases.dtype) != stored_biases
            )
            if not wrong.logical_and_(differs).any():
                break
        return self.group * int(wrong.sum())


@dataclass(frozen=True)
class Fp8:
    """Called, it gives the values' bytes."""

    codes: Weight
    scales: Weight

    def __call__(self, rows: range) -> Tensor:
        return _bytes(self.codes.raw(rows))

    def decode(self, rows: range) -> Tensor:
        return torch.from_numpy(_E4M3.numpy().take(self(rows).numpy())).mul_(self.scales.raw(rows))

    def count_wrong(self, planned: Tensor, rows: range) -> int:
        """compressed-tensors computes in the dtype of the scales, and adds a zero point of 0."""
        values, found = planned.float(), self.scales.raw(rows)
        scales = (values.abs().amax(dim=1, keepdim=True) / 448).to(found.dtype)
        scales[scales == 0] = torch.finfo(found.dtype).eps
        codes = (values / scales).to(found.dtype).add_(0.0).clamp_(-448, 448).to(torch.float8_e4m3fn)
        return int(((_bytes(codes) != self(rows)) | (scales != found)).count_nonzero())


def _affine(module: str, entries: Weights, config: dict[str, Any]) -> Weight:
    words, scales, biases = (entries.pop(f"{module}.{part}", None) for part in ("weight", "scales", "biases"))
    settings = config.get("quantization") or {}
    settings = settings.get(module, settings)  # mlx-lm takes a module's own settings first, and False for none
    if not (words and scales and biases and isinstance(settings, dict) and settings.get("mode", "affine") == "affine"):
        raise MismatchError(f"{module} has scales, but the config and its other entries do not make it affine")
    bits, group = settings.get("bits"), settings.get("group_size", 0)
    shape = (*scales.shape[:-1], scales.shape[-1] * group)
    if (
        bits not in (2, 3, 4, 5, 6, 8)
        or words.shape != (*shape[:-1], shape[-1] * bits // 32)
        or biases.shape != scales.shape
    ):
        raise MismatchError(f"the config says {bits} bits in groups of {group}, which does not fit {module}")
    if words.dtype != "uint32":
        raise MismatchError(f"{module}.weight is {words.dtype}, and MLX packs levels in uint32")
    entry = Affine(words, scales, biases, bits, group)
    return Weight(shape, f"{bits}bit", entry, entry.decode)


def _fp8(module: str, entries: Weights, config: dict[str, Any]) -> Weight:
    codes, scales = entries.pop(f"{module}.weight", None), entries.pop(f"{module}.weight_scale")
    settings = config.get("quantization_config") or {}
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    header = [settings.get(key) for key in ("quant_method", "format", "quantization_status")]
    is_described = header == ["compressed-tensors", "float-quantized", "compressed"] and len(schemes) == 1
    if not is_described or any(schemes[0].get(key) != value for key, value in _FP8_WEIGHTS.items()):
        raise MismatchError(f"{module} has a weight_scale, but quantization_config does not describe FP8 by channel")
    patterns = (name[3:] if name.startswith("re:") else f"{re.escape(name)}$" for name in settings.get("ignore") or ())
    if any(re.match(pattern, module) for pattern in patterns):
        raise MismatchError(f"{module} is quantised, but quantization_config ignores it")
    if not codes or codes.dtype != "float8_e4m3fn" or scales.shape != (*codes.shape[:-1], 1):
        raise MismatchError(f"{module} is not float8_e4m3fn with one scale for each row")
    entry = Fp8(codes, scales)
    return Weight(codes.shape, "fp8", entry, entry.decode)


def joined(entries: Weights, config: dict[str, Any]) -> Weights:
    """A result's safetensors entries, with those that hold one quantised tensor joined under its planned name."""
    weights = dict(entries)
    for name in entries:
        module, _, part = name.rpartition(".")
        if part == "scales" and f"{module}.biases" in entries:
            weights[f"{module}.weight"] = _affine(module, weights, config)
        elif part == "weight_scale":
            weights[f"{module}.weight"] = _fp8(module, weights, config)
    return weights
