"""Our GGUF writer gives the bytes that the `gguf` package's gives."""

import gguf
import numpy as np

from ckptflow.containers.gguf import GgufWriter
from ckptflow.containers.writer import Entry

KEYS = {
    "a.count": ("uint32", 7),
    "a.flag": ("bool", True),
    "a.flags": ("array", [True, False]),
    "a.heads": ("array", [0, -2, 8]),
    "a.huge": ("uint64", 2**40),
    "a.negative": ("int32", -1),
    "a.scores": ("array", [0.1, -1e9]),
    "a.text": ("string", "naïve 日本語"),
    "a.theta": ("float32", 1e-5),
    "a.tokens": ("array", ["", "é", "\0"]),
    "split.count": ("uint16", 3),
    "split.tensors.count": ("int32", 9),
}
TENSORS = {"odd": np.arange(5, dtype=np.float16), "experts": np.arange(24, dtype=np.float32).reshape(2, 3, 4)}


def test_the_same_bytes(tmp_path):
    package = gguf.GGUFWriter(tmp_path / "expected.gguf", "llama")
    for key, (kind, value) in KEYS.items():
        getattr(package, f"add_{kind}")(key, value)
    for name, tensor in TENSORS.items():
        package.add_tensor(name, tensor)
    package.write_header_to_file()
    package.write_kv_data_to_file()
    package.write_tensors_to_file()
    package.close()

    writer = GgufWriter((written := bytearray()).extend)
    metadata = {key: value for key, (_, value) in reversed(KEYS.items())} | {"general.architecture": "llama"}
    writer.start([Entry(name, tensor.dtype.name, tensor.shape) for name, tensor in TENSORS.items()], metadata)
    for tensor in TENSORS.values():
        writer.write(tensor.tobytes())
        writer.end()
    assert written == (tmp_path / "expected.gguf").read_bytes()
