"""MXFP4: 32 four-bit floats under a power of two. Written only from MXFP4 values, which it holds exactly."""

import numpy as np

from ckptflow.encodings.bits import Array
from ckptflow.encodings.compiler import kernel
from ckptflow.encodings.lanes import (
    LANES,
    Lanes,
    bits_of,
    helper,
    larger,
    largest,
    load,
    magnitude,
    store,
    truncated,
    where,
)

BLOCK = 32


@helper
def _code(x: Lanes) -> Lanes:
    """Of 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with its sign."""
    size = magnitude(x)
    return truncated(where(size < 2, size * 2, where(size < 4, size + 2, size / 2 + 4))) | bits_of(x) >> 28 & 8


@kernel
def _encode(values: Array, blocks: Array) -> None:
    for block in range(len(blocks)):
        front, back = load(values, block * BLOCK), load(values, block * BLOCK + LANES)
        peak = np.float32(largest(larger(magnitude(front), magnitude(back))))
        exponent = max(0, (int(peak.view(np.int32)) >> 23) - 2)  # makes the peak 4 or 6
        factor = np.int32(254 - exponent << 23).view(np.float32)
        blocks[block, 0] = exponent
        store(blocks, block * (1 + LANES) + 1, _code(front * factor) | _code(back * factor) << 4)


def encode(values: Array, _importance: Array | None) -> Array:
    _encode(values, blocks := np.empty((values.size // BLOCK, 1 + LANES), np.uint8))
    return blocks
