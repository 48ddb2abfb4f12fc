"""The pickle inside a torch file: which tensors it describes, and on which storages."""

import pickle
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ckptflow.containers.dtypes import DTYPES
from ckptflow.containers.inert_pickle import InertUnpickler, Name, as_dict
from ckptflow.containers.state_dict import find_weights
from ckptflow.containers.stored import (
    MAX_VALUES,
    Member,
    Size,
    Sizes,
    Stored,
    check_limit,
    check_name,
    check_shape,
    damaged,
    extent,
    row_major,
)
from ckptflow.containers.writer import Entry
from ckptflow.errors import InputError

MAX_PICKLE_TENSORS = 20_000

_STORAGE_DTYPES = {dtype.torch_storage: name for name, dtype in DTYPES.items()} | {"UntypedStorage": "uint8"}
_Geometry = tuple[Size, Sizes, Sizes]  # offset, shape, strides


class Storage(msgspec.Struct, frozen=True):
    key: str
    dtype: str
    length: int

    @property
    def size(self) -> int:
        return self.length * DTYPES[self.dtype].size


class _Tensor(msgspec.Struct):
    """A call of one of torch's rebuilding functions, not yet checked."""

    function: object
    arguments: tuple[Any, ...]


class Unpickler(InertUnpickler):
    """Collects the storages that the pickles mention."""

    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(path, data)
        self.storages: dict[str, Storage] = {}

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        name = function.name if isinstance(function, Name) else ""
        first = arguments[0] if arguments else None
        if name.startswith("_rebuild_parameter") or name in ("Size", "ZeroStageEnum"):
            return first
        if name.startswith("_rebuild_from_type") and isinstance(arguments[2], tuple):
            return self.call(first, arguments[2])
        if name.startswith("_rebuild_") or isinstance(first, Storage):
            return _Tensor(function, arguments)
        if name == "OrderedDict" and isinstance(first, list):  # as Python 2 wrote it
            pairs, first[:] = first[:], []  # emptied, so that one list cannot be copied over and over
            return as_dict([item for pair in pairs if isinstance(pair, list) for item in pair[:2]])
        return {}

    def persistent(self, identity: Any) -> object:
        match identity:
            case ("storage", Name(name=kind), *_) if kind.startswith(("QInt", "QUInt")):
                raise InputError(f"{self.path}: already quantised (it holds a {kind}); convert the unquantised model")
            case ("storage", Name(name=kind), str() | int() as key, _, int(length), *_) if kind in _STORAGE_DTYPES:
                if any(identity[5:6]):  # a view of another storage, as only the earliest legacy files have
                    return None
                storage = Storage(str(key), _STORAGE_DTYPES[kind], length)
                if not 0 <= length <= MAX_VALUES or self.storages.setdefault(storage.key, storage).size != storage.size:
                    raise ValueError(f"storage {key} has no single valid size")
                return storage
        return None


def _storage_and_dtype(tensor: _Tensor) -> tuple[Storage, str] | None:
    """The last argument, where there is one more, holds torch's flags for lazy negation and conjugation."""
    match tensor.function, tensor.arguments:
        case Name("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2"), (Storage() as storage, _, _, _, *_):
            return None if any(tensor.arguments[6:7]) else (storage, storage.dtype)
        case Name("torch._utils", "_rebuild_tensor_v3"), (Storage() as storage, _, _, _, _, _, Name(name=dtype), *_):
            return None if any(tensor.arguments[7:8]) or dtype not in DTYPES else (storage, dtype)
    return None


class TorchFile(NamedTuple):
    path: Path
    root: Any  # plain data, with a placeholder for each tensor
    places: dict[str, tuple[int, Member | None]]  # where each storage starts

    def tensor(self, name: str, placeholder: object) -> Stored:
        path = self.path
        check_name(path, name)
        if not isinstance(placeholder, _Tensor) or not (found := _storage_and_dtype(placeholder)):
            raise InputError(
                f"{path}: {name} is not a plain dense tensor of a known dtype (it may be quantised, sparse, "
                "complex or without data); save the model's ordinary state_dict"
            )
        try:
            offset, shape, strides = msgspec.convert(placeholder.arguments[1:4], _Geometry)
        except msgspec.ValidationError as error:
            raise damaged(path, f"{name} has an impossible offset, shape or strides") from error
        check_shape(path, name, shape)
        storage, dtype = found
        item = DTYPES[dtype].size
        if len(shape) != len(strides) or (all(shape) and (offset + extent(shape, strides)) * item > storage.size):
            raise damaged(path, f"{name} passes the end of its storage")
        start, member = self.places[storage.key]
        return Stored(str(path), start + offset * item, dtype, shape, strides, member)

    def weights(self) -> dict[str, Stored]:
        weights = find_weights(self.path, self.root, _Tensor)
        check_limit(self.path, "the tensor count", len(weights), MAX_PICKLE_TENSORS)
        return {name: self.tensor(name, placeholder) for name, placeholder in weights.items()}


def dump_state_dict(entries: Sequence[Entry]) -> bytes:
    """A protocol 2 pickle in which entry N owns storage N. `pickle.dumps` would have to import torch."""

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()

    def number(value: int) -> bytes:
        return pickle.LONG1 + struct.pack("<Bq", 8, value)

    def group(items: Iterable[bytes]) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def named(module: str, name: str | None) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    no_hooks = named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    parts = [pickle.PROTO, b"\x02", pickle.EMPTY_DICT]
    for key, entry in enumerate(entries):
        dtype = DTYPES[entry.dtype]
        storage = [text("storage"), named("torch", dtype.torch_storage), text(str(key)), text("cpu")]
        arguments = [
            group([*storage, number(entry.size // dtype.size)]) + pickle.BINPERSID,
            number(0),
            group(map(number, entry.shape)),
            group(map(number, row_major(entry.shape))),
            pickle.NEWFALSE,
            no_hooks,
        ]
        rebuild = named("torch._utils", "_rebuild_tensor_v2") + group(arguments) + pickle.REDUCE
        parts += [text(entry.name), rebuild, pickle.SETITEM]
    return b"".join(parts) + pickle.STOP
