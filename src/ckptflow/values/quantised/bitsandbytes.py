"""bitsandbytes' nf4: a weight is flattened, and each block of values has a scale, which may be quantised in turn."""

from math import prod
from typing import Annotated

import msgspec
from msgspec.structs import replace

from ckptflow.containers.dtypes import FLOATS, byte_size
from ckptflow.containers.stored import Count, read_bytes
from ckptflow.values.quantised.entries import Entries, tiles
from ckptflow.values.tensors import Dequantised, Packed, Reshaped, Tensor

_STATE = ".quant_state.bitsandbytes__nf4"
_FLOAT32 = ["float32"]


class _State(msgspec.Struct):
    shape: Annotated[tuple[Count, ...], msgspec.Meta(min_length=2, max_length=3)]
    blocksize: Count
    nested_blocksize: Count | None = None
    nested_offset: float = 0.0


def _scales(entries: Entries, name: str, state: _State, grid: tuple[int, int]) -> Tensor:
    count = prod(grid)
    if not state.nested_blocksize:
        return entries.take(f"{name}.absmax", _FLOAT32, [count]).strided(grid)
    codes = entries.take(f"{name}.absmax", ["uint8"], [count]).strided((1, count))
    levels = entries.take(f"{name}.nested_quant_map", _FLOAT32, [256])
    outer = entries.take(f"{name}.nested_absmax", _FLOAT32, [tiles(count, state.nested_blocksize)])
    tile, outer = (1, state.nested_blocksize), outer.strided((1, *outer.shape))
    flat = Dequantised("nf4", "float32", codes.shape, Packed(codes), levels, outer, tile, biases=state.nested_offset)
    return flat if grid[0] == 1 else Reshaped(flat, grid)


def _weight(entries: Entries, name: str) -> Tensor:
    try:
        state = msgspec.json.decode(read_bytes(entries.take(name + _STATE, ["uint8"])), type=_State)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise entries.misfit(name, f"its quant_state is invalid ({error})") from error
    stored = entries.take(name, ["uint8", *FLOATS])  # for FSDP, the bytes may be labelled as floats
    count, size = prod(state.shape), byte_size(stored.dtype, stored.shape)
    if size != tiles(count, 2) or not stored.is_row_major:
        raise entries.misfit(name, f"it has {size:,} bytes for {list(state.shape)} values")
    spans_rows = state.shape[-1] % state.blocksize or state.shape[-1] % 2
    height, width = (1, count) if spans_rows else (count // state.shape[-1], state.shape[-1])
    codes = Packed(replace(stored, dtype="uint8").strided((height, tiles(width, 2))), 4, order=(1, 0))
    levels = entries.take(f"{name}.quant_map", _FLOAT32, [16])
    scales = _scales(entries, name, state, (height, tiles(width, state.blocksize)))
    weight = Dequantised("nf4", entries.dtype, (height, width), codes, levels, scales, (1, state.blocksize))
    return weight if weight.shape == state.shape else Reshaped(weight, state.shape)


def read(entries: Entries) -> None:
    if entries.settings.get("load_in_8bit") or entries.stems(".SCB"):
        raise entries.unsupported("bitsandbytes' LLM.int8")
    if entries.stems(".quant_state.bitsandbytes__fp4"):
        raise entries.unsupported("bitsandbytes' fp4")
    for name in entries.stems(_STATE):
        entries.add_linear(name, _weight(entries, name))
