"""ggml's block types, in the very bytes that a plain x86 build of `llama-quantize` writes.

That takes float32 throughout, and the same order in every sum and product: do not tidy the arithmetic.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ckptflow.encodings.bits import Array
from ckptflow.encodings.ggml import iq4, k_quants, mxfp4, small_blocks
from ckptflow.encodings.lanes import LANES

_ENCODERS: dict[str, Callable[[Array, Array | None], Array]] = {
    "q8_0": small_blocks.encode_q8_0,
    "q4_0": partial(small_blocks.encode_symmetric, 4),
    "q5_0": partial(small_blocks.encode_symmetric, 5),
    "q4_1": partial(small_blocks.encode_affine, 4),
    "q5_1": partial(small_blocks.encode_affine, 5),
    "q3_k": k_quants.encode_q3_k,
    "q4_k": partial(k_quants.encode_affine, 4),
    "q5_k": partial(k_quants.encode_affine, 5),
    "q6_k": k_quants.encode_q6_k,
    "iq4_nl": iq4.encode_nl,
    "iq4_xs": iq4.encode_xs,
    "mxfp4": mxfp4.encode,
}
DECODERS = {"q8_0": small_blocks.decode_q8_0, "q4_0": small_blocks.decode_q4_0}  # the `gguf` package does the rest


def encode(values: Array, dtype: str, importance: Array | None = None) -> Array:
    """Rows of finite float32 as rows of bytes. `importance` is an imatrix's, one number for each column."""
    rows = len(values)
    if rows % LANES:  # the searches take that many blocks, or rows, at a time
        values = np.pad(values, ((0, -rows % LANES), (0, 0)))
    blocks = _ENCODERS[dtype](np.ascontiguousarray(values), importance)
    return blocks.view(np.uint8).reshape(len(values), -1)[:rows]
