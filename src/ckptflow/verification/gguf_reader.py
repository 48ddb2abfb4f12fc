"""The `gguf` package's reader, made to step over arrays."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np


class ReaderWithoutArrays(gguf.GGUFReader):
    """The package makes two numpy objects for each token and merge: seconds, and hundreds of megabytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "c")  # copy-on-write, because torch takes only writable arrays

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, int(orig_offs) + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], []

    def scalars(self) -> dict[str, Any]:
        return {key: field.contents() for key, field in self.fields.items() if field.types}
