"""Turns assembled rows into the bytes to store. Refuses what is not finite, before or after the cast."""

import numpy as np

from ckptflow.encodings.bits import Array, all_finite
from ckptflow.engine.assembly import Assembler
from ckptflow.errors import CkptflowError, InputError, RefusalError
from ckptflow.plan.output import Planned


def rounded(assembler: Assembler, tensor: Planned, rows: range) -> Array:
    codec = assembler.reader.codec
    with np.errstate(all="ignore"):
        bits, dtype = assembler.unrounded(tensor.view, rows)
        is_finite = all_finite(bits, dtype)
        if is_finite and dtype != tensor.dtype:
            bits = codec.narrow(codec.widen(bits, dtype), tensor.dtype)
            is_finite = all_finite(bits, tensor.dtype)
        if not is_finite:
            raise _explain(assembler, tensor, rows)
    return bits.reshape(-1).view(np.uint8)


def _explain(assembler: Assembler, tensor: Planned, rows: range) -> CkptflowError:
    assembler.reader.confirm_intact()  # damage is the likelier cause
    largest = (0.0, "")
    for where, bits, dtype, scale in assembler.ingredients(tensor.view, rows):
        if not all_finite(bits, dtype):
            return InputError(f"{where} holds NaN or infinity; the training run diverged or the file is damaged")
        values = bits.view(np.float64) if dtype == "float64" else assembler.reader.codec.widen(bits, dtype)
        largest = max(largest, (float(np.abs(values).max()) * scale, where))
    size, where = largest
    wider = "bfloat16 or float32" if size < 3.3e38 else "float32" if size < 3.4e38 else "native"
    return RefusalError(f"{where} reaches {size:.4g}, which overflows {tensor.dtype}; ask for {wider}")
