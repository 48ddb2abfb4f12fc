"""Decodes quantised tensors and judges their stored values. With `encodings` it shares only the compiler."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from ckptflow.containers.dtypes import DTYPES
from ckptflow.encodings.bits import Array
from ckptflow.verification.quantised.scaled import Affine, Fp8, joined
from ckptflow.verification.weight import Weight

__all__ = ["caveats", "count_wrong", "ggml_weight", "joined"]

# The types that ckptflow only reads: the most that their error may be, as a share of the values' root mean square.
ERROR_BOUNDS = {
    **dict.fromkeys(("nvfp4", "iq3_s", "iq3_xxs"), 0.45),
    **dict.fromkeys(("q2_k", "iq2_s", "iq2_xs", "iq2_xxs"), 0.7),
    **dict.fromkeys(("iq1_m", "iq1_s"), 0.9),
    **dict.fromkeys(("tq1_0", "tq2_0"), 1.0),
}


def _decode(rows: Array, dtype: str) -> Array:
    from ckptflow.verification.quantised.blocks import decode  # late, because it loads numba

    return decode(rows, dtype)


def ggml_weight(shape: tuple[int, ...], dtype: str, raw: Callable[[range], Tensor]) -> Weight:
    """`raw` gives the bytes of some rows' blocks, as a uint8 matrix."""
    return Weight(shape, dtype, raw, lambda rows: torch.from_numpy(_decode(raw(rows).numpy(), dtype)))


def _wrong_blocks(values: Array, data: Array, dtype: str, weighted: bool) -> Array:
    from ckptflow.verification.quantised import blocks, searched, unsearched

    groups = blocks.READERS[dtype](data := blocks.as_blocks(data, dtype))
    if dtype == "q8_0" or (dtype in unsearched.UNSEARCHED and not weighted):
        return unsearched.wrong_blocks(values, data, groups, dtype)
    return searched.wrong_blocks(values, data, groups, dtype, weighted=weighted and dtype != "mxfp4")


@np.errstate(all="ignore")
def count_wrong(planned: Tensor, stored: Weight, rows: range, *, foreign: bool, weighted: bool = False) -> int:
    """How many values in these rows of `stored` lie in blocks that quantising the `planned` rows cannot give.

    `weighted` says that an imatrix may have guided the quantiser.
    """
    if isinstance(stored.raw, Affine):
        return stored.raw.count_wrong(planned, rows, foreign=foreign)
    if isinstance(stored.raw, Fp8):
        return stored.raw.count_wrong(planned, rows)
    values, data, dtype = planned.float().contiguous().numpy(), stored.raw(rows).numpy(), stored.dtype
    if dtype in ERROR_BOUNDS:
        error = np.linalg.norm(_decode(data, dtype) - values)
        return 0 if error <= ERROR_BOUNDS[dtype] * np.linalg.norm(values) + 1e-4 * values.size**0.5 else values.size
    if dtype == "mxfp4" and not foreign:  # ckptflow writes it only where it rounds nothing
        return int(np.count_nonzero(_decode(data, dtype) != values))
    wrong = int(np.count_nonzero(_wrong_blocks(values, data, dtype, weighted)))
    if wrong and np.array_equal(_decode(data, dtype), values):  # the source's own blocks, however they were made
        return 0
    return wrong * DTYPES[dtype].block


def caveats(dtypes: Collection[str]) -> list[str]:
    """What the verdict should say of a file that has tensors of these types."""
    if not (names := ", ".join(sorted(set(dtypes) & set(ERROR_BOUNDS)))):
        return []
    return [f"the tensors in {names} were held only to a bound on their error, which a close relative would meet too"]
