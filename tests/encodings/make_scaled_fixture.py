"""Writes scaled.safetensors: some rows, and what MLX and compressed-tensors make of them.

Run it with `mlx[cpu]` and `compressed-tensors` installed. The file was made with versions 0.32.5 and 0.21.0.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file


def from_mlx(array):
    return torch.from_numpy(np.array(array.view(mx.uint8)))


def answers(rows):
    found = {}
    for dtype in "float32", "float16", "bfloat16":
        values = rows.to(getattr(torch, dtype))
        for bits in 4, 6, 8:
            entries = mx.quantize(mx.array(values.float().numpy()).astype(getattr(mx, dtype)), 64, bits)
            found |= {f"{dtype}.{bits}bit.{n}": from_mlx(entry) for n, entry in enumerate(entries)}
        arguments = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).weights
        scale, zero = calculate_qparams(*values.aminmax(dim=1, keepdim=True), arguments)
        codes = quantize(values, scale, zero, arguments, dtype=torch.float8_e4m3fn)
        found |= {f"{dtype}.fp8.{n}": entry.view(torch.uint8) for n, entry in enumerate((codes, scale))}
    return found


if __name__ == "__main__":
    noise = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
    row = noise[:1]
    kinds = [
        noise * 0.02,
        row**5,
        row * 0,
        row * 0 + 0.3,
        row.abs() + 1,
        -row.abs(),
        row.round(),
        row * 1e-5,
        row * 1e-8,
    ]
    rows = torch.cat(kinds)
    save_file({"rows": rows} | answers(rows), Path(__file__).with_name("scaled.safetensors"))
