"""Files past a limit, or whose offsets cannot be right, are refused before they cost much."""

import json
import pickle
import struct
import tracemalloc
import zipfile

import pytest
import torch

import ckptflow
from ckptflow.containers import gguf, inert_pickle, safetensors, torch_pickle, torch_zip
from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.sniff import LLMC_MAGIC
from ckptflow.containers.stored import MAX_TENSORS
from ckptflow.errors import InputError
from ckptflow.formats.hf.folder import MAX_INDEX_BYTES, MAX_SHARDS
from ckptflow.records.documents import MAX_DOCUMENT_BYTES, MAX_JSON_VALUES, MAX_YAML_BYTES

INDEX, SAFETENSORS, TORCH = "model.safetensors.index.json", "model.safetensors", "pytorch_model.bin"


def safetensors_of(header, size=8):
    text = json.dumps({k: {"dtype": "U8", "shape": s, "data_offsets": at} for k, (s, at) in header.items()}).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def gguf_of(tensors=0, keys=0, rest=b""):
    return b"GGUF" + struct.pack("<I2Q", 3, tensors, keys) + rest


def gguf_at(*offsets):
    """Tensors of 64 bytes each, and 128 bytes of data."""
    header = gguf_of(
        len(offsets), 0, b"".join(struct.pack("<QBIQIQ", 1, 97 + n, 1, 16, 0, at) for n, at in enumerate(offsets))
    )
    return header + bytes(-len(header) % 32 + 128)


def zip_of(path, data, **fields):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
        for key, value in fields.items():
            setattr(archive.infolist()[0], key, value)


def long_directory(path):
    size = torch_zip.MAX_DIRECTORY_BYTES + 1
    return b"PK\x03\x04" + bytes(size) + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, size, 4, 0)


def index_naming(shard):
    return lambda _: json.dumps({"weight_map": {"a": shard}}).encode()


LIMIT = "past the limit of"
FILES = {
    "header length": (SAFETENSORS, lambda _: struct.pack("<Q", safetensors.MAX_HEADER_BYTES + 1) + b"{", LIMIT),
    "safetensors count": (
        SAFETENSORS,
        lambda _: struct.pack("<Q", 10_500_000) + b'{"":0' + b',"":0' * 2_100_000,
        f"{LIMIT} {MAX_TENSORS:,}",
    ),
    "name": (SAFETENSORS, lambda _: safetensors_of({"a" * 1001: ([8], [0, 8])}), LIMIT),
    "rank": (SAFETENSORS, lambda _: safetensors_of({"a": ([1] * 9, [0, 1])}, 1), "length <= 8"),
    "values": (SAFETENSORS, lambda _: safetensors_of({"a": ([1 << 30, 1 << 30, 0], [0, 0])}, 0), LIMIT),
    "overlap": (SAFETENSORS, lambda _: safetensors_of({"a": ([6], [0, 6]), "b": ([4], [4, 8])}), "a and b overlap"),
    "gap": (SAFETENSORS, lambda _: safetensors_of({"a": ([2], [0, 2]), "b": ([4], [4, 8])}), "gap between a and b"),
    "past the end": (SAFETENSORS, lambda _: safetensors_of({"a": ([1 << 39], [0, 1 << 39])}), "truncated"),
    "zip directory": (TORCH, long_directory, LIMIT),
    "pickle length": (TORCH, lambda path: zip_of(path, b"N.", file_size=inert_pickle.MAX_PICKLE_BYTES + 1), LIMIT),
    "memo index": (TORCH, lambda path: zip_of(path, b"}r\xff\xff\xff\x7f."), "holds no weights"),
    "unfinished pickle": (TORCH, lambda path: zip_of(path, b"}(}."), "does not end in one object"),
    "call of a tuple": (TORCH, lambda path: zip_of(path, b"))R."), "no function"),
    "pickled length": (TORCH, lambda path: zip_of(path, b"\x8e" + struct.pack("<Q", 1 << 40)), "cut short"),
    "key nested deeply": (TORCH, lambda path: zip_of(path, b"})" + b"\x85" * 20_000 + b"Ns."), "holds no weights"),
    "key that doubles": (TORCH, lambda path: zip_of(path, b"})" + b"q\0h\0\x86" * 99 + b"Ns."), "holds no weights"),
    "GGUF tensors": ("m.gguf", lambda _: gguf_of(tensors=gguf.MAX_RECORDS + 1), LIMIT),
    "GGUF keys": ("m.gguf", lambda _: gguf_of(keys=gguf.MAX_RECORDS + 1), LIMIT),
    "GGUF items": ("m.gguf", lambda _: gguf_of(0, 1, struct.pack("<Q2IQ", 0, 9, 8, gguf.MAX_ITEMS + 1)), LIMIT),
    "GGUF header": ("m.gguf", lambda _: gguf_of(0, 1, struct.pack("<Q", gguf.MAX_HEADER_BYTES)), LIMIT),
    "GGUF overlap": ("m.gguf", lambda _: gguf_at(0, 32), "a and b overlap"),
    "GGUF gap": ("m.gguf", lambda _: gguf_at(64), "gap between the header and a"),
    "GGUF past the end": ("m.gguf", lambda _: gguf_at(0, 64, 128), "truncated"),
    "llm.c layers": ("m.bin", lambda _: struct.pack("<8i992x", LLMC_MAGIC, 3, 8, 8, 1 << 30, 1, 8, 8), LIMIT),
    "index length": (INDEX, lambda _: b"{" + bytes(MAX_INDEX_BYTES), LIMIT),
    "index count": (INDEX, lambda _: b'{"weight_map":{' + b'"a":"b",' * (MAX_TENSORS + 1), LIMIT),
    **{
        f"index names {shard}": (INDEX, index_naming(shard), "outside its folder")
        for shard in ("../model.safetensors", "/tmp/model.safetensors", "a/../../b", "..\\b", "..")
    },
    "JSON length": ("config.json", lambda _: b"{" + bytes(MAX_DOCUMENT_BYTES), LIMIT),
    "JSON values": ("config.json", lambda _: b"[" + b"[]," * MAX_JSON_VALUES, LIMIT),
    "half a character": ("config.json", lambda _: b'{"model_type": "gpt2", "n_head": "\\ud800"}', "surrogates"),
    "JSON depth": ("config.json", lambda _: b"[" * 100_000, "not valid JSON"),
    "YAML length": ("model_config.yaml", lambda _: b"#" * (MAX_YAML_BYTES + 1), LIMIT),
}


@pytest.mark.parametrize("case", FILES)
def test_refused_in_little_memory(tmp_path, case):
    name, make, message = FILES[case]
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    if name.startswith(("config", "model_config")):
        torch.save({"w": torch.ones(1)}, tmp_path / "lit_model.pth")
    if content := make(tmp_path / name):
        (tmp_path / name).write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            ckptflow.inspect(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_too_many_shards(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {n: str(n) for n in range(MAX_SHARDS + 1)}}))
    with pytest.raises(InputError, match=f"shard count is .* {LIMIT}"):
        ckptflow.inspect(tmp_path)


def test_too_many_pickle_instructions(tmp_path):
    zip_of(tmp_path / TORCH, pickle.NONE * inert_pickle.MAX_PICKLE_OPS + pickle.STOP)
    with pytest.raises(InputError, match=f"instruction count is .* {LIMIT}"):
        read_state_dict(tmp_path / TORCH)


def test_too_many_pickled_tensors(tmp_path):
    torch.save(dict.fromkeys(map(str, range(torch_pickle.MAX_PICKLE_TENSORS + 1)), torch.ones(1)), tmp_path / TORCH)
    with pytest.raises(InputError, match=f"tensor count is .* {LIMIT}"):
        read_state_dict(tmp_path / TORCH)


def test_a_dict_held_in_many_places_is_searched_once(tmp_path):
    root = {"w": torch.ones(1)}
    for _ in range(3):
        root = dict.fromkeys(map(str, range(3000)), root)
    torch.save(root, tmp_path / TORCH)
    assert list(read_state_dict(tmp_path / TORCH)) == ["w"]
