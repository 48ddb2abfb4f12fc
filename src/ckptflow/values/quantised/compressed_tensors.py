"""compressed-tensors: FP8 or int8 with one byte for each value, and integers packed into int32."""

import struct
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from ckptflow.containers.stored import MAX_VALUES, Count, read_bytes
from ckptflow.values.quantised.entries import Entries, Tile, tiles
from ckptflow.values.quantised.floats import FLOAT8, scaled_bytes
from ckptflow.values.tensors import Dequantised, Packed

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


class _Weights(msgspec.Struct):
    num_bits: Annotated[int, msgspec.Meta(ge=1, le=16)] = 8
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None

    @property
    def tile(self) -> Tile | None:
        return self.block_structure or ((1, self.group_size) if self.group_size and self.group_size > 0 else None)


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def _packed(entries: Entries, name: str, schemes: list[_Weights]) -> Dequantised:
    """Groups choose their modules by class, which no file records, so a weight's scheme is the one that fits it."""
    words = entries.take_matrix(f"{name}_packed", ["int32"])
    stated = entries.take(f"{name}_shape", ["int64", "int32"], [len(words.shape)])
    shape = struct.unpack(f"<{len(words.shape)}{'q' if stated.dtype == 'int64' else 'i'}", read_bytes(stated))
    *stack, height, width = shape
    schemes = [s for s in schemes if words.shape == (*stack, height, tiles(width * s.num_bits, 32)) and s.num_bits <= 8]
    if len({scheme.num_bits for scheme in schemes}) != 1 or not 0 < width <= MAX_VALUES:
        raise entries.misfit(name, f"no single group's num_bits packs {list(shape)} into {list(words.shape)}")
    bits = schemes[0].num_bits
    scales, tile = entries.take_scales(f"{name}_scale", shape, filter(None, (scheme.tile for scheme in schemes)))
    weight = Dequantised(f"int{bits}", entries.dtype, shape, Packed(words, bits), "uint8", scales, tile)
    if f"{name}_zero_point" not in entries.left and any(scheme.symmetric for scheme in schemes):
        return replace(weight, zero_offset=1 << bits - 1)
    if stack or tile[0] > 1:
        raise entries.unsupported("compressed-tensors' packed integers with a zero point for several rows")
    zeros = entries.take(f"{name}_zero_point", ["int32"], (tiles(height * bits, 32), scales.shape[-1]))
    return replace(weight, zeros=Packed(zeros.transposed(), bits, transposed=True))


def _unpacked(entries: Entries, name: str, schemes: list[_Weights]) -> Dequantised:
    weight = scaled_bytes(entries, name, (*FLOAT8, "int8"), filter(None, (scheme.tile for scheme in schemes)))
    if f"{name}_zero_point" not in entries.left and any(scheme.symmetric for scheme in schemes):
        return weight
    zeros, tile = entries.take_scales(f"{name}_zero_point", weight.shape, [weight.tile], [weight.codes.words.dtype])
    if tile != weight.tile:
        raise entries.misfit(name, "its zero points and its scales cover different tiles")
    return replace(weight, zeros=Packed(zeros))


def read(entries: Entries) -> None:
    settings = entries.settings_as(_Settings)
    groups = [group for group in settings.config_groups.values() if group.weights]
    if settings.transform_config:
        raise entries.unsupported("compressed-tensors' transforms, which rotate the weights")
    if (sparsity := settings.sparsity_config.get("format", "dense")) != "dense":
        raise entries.unsupported(f"compressed-tensors' {sparsity}")
    if others := [name for group in groups if (name := group.format or settings.format) not in _FORMATS]:
        raise entries.unsupported(f"compressed-tensors' {others[0]} format")
    schemes = [group.weights for group in groups if group.weights]
    weights = {name: _packed(entries, name, schemes) for name in entries.stems("_packed")}
    for name in [
        name for name, tensor in entries.left.items() if name.endswith(".weight") and tensor.dtype in (*FLOAT8, "int8")
    ]:
        weights[name] = _unpacked(entries, name, schemes)
    for name, weight in weights.items():
        if f"{name}_g_idx" in entries.left:
            weight = replace(weight, groups=entries.take(f"{name}_g_idx", ["int32", "int64"], weight.shape[-1:]))
        entries.weights[name] = weight
