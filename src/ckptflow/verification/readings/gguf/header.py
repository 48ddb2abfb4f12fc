"""A GGUF file's keys and tensors, as the `gguf` package finds them."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ckptflow.containers.gguf import read_tensors
from ckptflow.verification.files import file_weight
from ckptflow.verification.quantised import ggml_weight
from ckptflow.verification.weight import Weight, Weights

_LONGEST_ARRAY = 512  # llama.cpp's limit on layers
_ELEMENTS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ELEMENTS |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class _Reader(gguf.GGUFReader):
    """Steps over long arrays: the package makes two numpy objects for each token, in seconds and hundreds of MB."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, int(orig_offs) + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            element = np.dtype(self.gguf_scalar_to_np[kind])
            if count <= _LONGEST_ARRAY:
                values = np.frombuffer(data, element, count, end)
                return 12 + values.nbytes, [values], [], [gguf.GGUFValueType.ARRAY]
            end += count * element.itemsize
        return end - orig_offs, [], [], []


def _weight(path: Path, tensor: gguf.ReaderTensor) -> Weight:
    kind, shape = tensor.tensor_type.name, tuple(map(int, tensor.shape[::-1]))
    if kind in _ELEMENTS:
        return file_weight(path, int(tensor.data_offset), _ELEMENTS[kind], shape)
    return ggml_weight(shape, kind.lower(), file_weight(path, int(tensor.data_offset), "uint8", tensor.data.shape).raw)


def read_header(path: Path) -> tuple[dict[str, Any], Weights]:
    """The keys leave out lists of strings, and of more numbers than a model has layers."""
    read_tensors(path)  # for the clearer errors
    reader = _Reader(path)
    keys = {
        key: field.parts[-1].tolist() if field.types[0] == gguf.GGUFValueType.ARRAY else field.contents()
        for key, field in reader.fields.items()
        if field.types
    }
    return keys, {tensor.name: _weight(path, tensor) for tensor in reader.tensors}
