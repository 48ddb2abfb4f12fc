"""llama.cpp's own quantisers as judges, and values that are hard for them."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import xxhash
from support.models import ROOT
from support.programs import require

WIDTH = 512
WRITTEN = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")


def kind_of(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


@cache
def _quantize_chunk():
    """The function that `llama-quantize` calls, from the library that is installed with it."""
    prefix = Path(require("llama-quantize")).resolve().parents[1]
    function = ctypes.CDLL(str(min(prefix.glob("lib/libggml-base.*")))).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return function


def ggml_quantize(values, dtype, importance=None):
    out = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind_of(dtype)), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    _quantize_chunk()(kind_of(dtype), values.ctypes.data, out.ctypes.data, 0, *values.shape, weights)
    return out


def ordinary_rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32) * 0.02


@cache
def hard_rows():
    """By kind. Their counts are no multiples of 16."""
    rng, noise = np.random.default_rng(1), ordinary_rows(45) * 50
    rows = {
        "ordinary": noise * 0.02,
        "bfloat16": ((noise * 0.02).view(np.uint32) & 0xFFFF_0000).view(np.float32),
        "outliers": rng.standard_t(2, noise.shape) * 0.02,
        "zeros of both signs": noise[:3] * 0,
        "constant": noise[:7, :1].repeat(WIDTH, axis=1),
        "positive": np.abs(noise[:7]) + 1,
        "negative": -np.abs(noise[:7]),
        "tied": rng.integers(-3, 4, (17, WIDTH)),
        "halfway": np.tile(np.c_[np.full(9, 127), rng.integers(-253, 254, (9, 31)) / 2], WIDTH // 32),
        "under half": np.tile([127, np.nextafter(np.float32(0.5), 0)], (1, WIDTH // 2)),
        "tiny": np.tile(noise, (2, 1)) * 10.0 ** np.linspace(-44, 2, 90)[:, None],
        "sparse": noise * (rng.random(noise.shape) < 0.05),
        "uneven groups": noise * (10.0 ** rng.integers(-6, 1, (45, WIDTH // 16))).repeat(16, axis=1),
    }
    return {kind: values.astype(np.float32) for kind, values in rows.items()}


@cache
def importances():
    rng = np.random.default_rng(2)
    alive = (rng.random(WIDTH) < 0.7) & (np.arange(WIDTH) >= 64)
    mild, wild = np.exp(rng.standard_normal(WIDTH)), np.exp(5 * rng.standard_normal(WIDTH)) * alive
    spiked = mild * np.where(np.arange(WIDTH) % 50, 1, 1e6)  # as the massive activations of real models make it
    weighted = {"mild": mild, "wild": wild, "spiked": spiked}
    return {"plain": None} | {kind: values.astype(np.float32) for kind, values in weighted.items()}


def llama_quantize(source, target, dtype, imatrix=None):
    options = ["--imatrix", imatrix] if imatrix else []
    subprocess.run([require("llama-quantize"), *options, source, target, dtype, "1"], check=True, capture_output=True)
    return target


def llama_imatrix(model, target, *options, context):
    text = ["-f", ROOT / "LICENSE", "--chunks", "2", "-c", str(context), "-t", "1", "--no-ppl"]
    subprocess.run(
        [require("llama-imatrix"), "-m", model, "-o", target, *text, *options], check=True, capture_output=True
    )
    return target


def tensor_digests(*paths):
    """Each tensor's type and the digest of its bytes, as the `gguf` package reads them."""
    tensors = (tensor for path in paths for tensor in _ReaderOfTensors(path).tensors)
    return {t.name: [t.tensor_type.name, xxhash.xxh3_64_hexdigest(t.data)] for t in tensors}


class _ReaderOfTensors(gguf.GGUFReader):
    """Steps over lists of text, which the package takes seconds to parse."""

    def _get_field_parts(self, start, kind):
        data = self.data.data
        if kind != gguf.GGUFValueType.ARRAY or data[start] != gguf.GGUFValueType.STRING:
            return super()._get_field_parts(start, kind)
        end = int(start) + 12
        for _ in range(int.from_bytes(data[end - 8 : end], "little")):
            end += 8 + int.from_bytes(data[end : end + 8], "little")
        return end - start, [], [], []


def write_imatrix(path, model, seed=0, without=()):
    """As `llama-imatrix` would for this GGUF. Its first expert was never reached."""
    rng, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["made-up.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in _ReaderOfTensors(model).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1 and tensor.name not in without:
            experts = int(np.prod(tensor.shape[2:]))
            counts = rng.integers(1, 1536, (experts, 1)).astype(np.float32)
            counts[0] *= experts == 1
            sums = counts * np.exp(1.5 * rng.standard_normal((experts, int(tensor.shape[0])), np.float32))
            writer.add_tensor(f"{tensor.name}.in_sum2", sums)
            writer.add_tensor(f"{tensor.name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
