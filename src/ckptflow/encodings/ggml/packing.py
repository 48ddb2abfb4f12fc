"""Puts levels and scales into the fields of blocks. A type of block is a structured dtype, with ggml's field names."""

import numpy as np

from ckptflow.encodings import casts
from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.lanes import LANES, load, store


def put_half(blocks: Array, field: str, values: Array) -> Array:
    """Stores one float16 in each block, and returns them as they will be read."""
    blocks[field] = bits = casts.finite(values, "float16")
    return bits.view(np.float16).astype(np.float32)


@kernel
def _pack(levels: Array, lowest: int, bits: int, run: int, out: Array, offset: int) -> None:
    runs, mask = 8 // bits, (1 << bits) - 1
    for block in range(len(out)):
        source, place = block * levels.shape[1], block * out.shape[1] + offset
        for _ in range(levels.shape[1] // (runs * run)):
            for start in range(source, source + run, LANES):
                packed = load(levels, start) >> lowest & mask
                for n in range(1, runs):
                    packed |= (load(levels, start + n * run) >> lowest & mask) << n * bits
                store(out, place, packed)
                place += LANES
            source += runs * run


def put_bits(blocks: Array, field: str, levels: Array, *, bits: int, run: int, lowest: int = 0) -> None:
    """Stores `bits` bits of each level, from bit `lowest` up.

    The first `run` levels take the low end of `run` bytes, the next `run` the bits above, and so on until those bytes
    are full.
    """
    levels = levels.reshape(len(blocks), -1)
    if run % LANES == 0:
        assert blocks.dtype.fields
        offset = blocks.dtype.fields[field][1]
        _pack(levels, lowest, bits, run, blocks.view(np.uint8).reshape(len(blocks), -1), offset)
    elif bits == run == 1:
        blocks[field] = np.packbits(levels & 1 << lowest, bitorder="little").reshape(len(blocks), -1)
    else:
        runs = (levels >> lowest & (1 << bits) - 1).reshape(len(blocks), -1, 8 // bits, run)
        blocks[field] = np.reshape(sum(runs[:, :, n] << n * bits for n in range(8 // bits)), (len(blocks), -1))
