"""The pickle inside a torch file, read without importing or calling anything that it names."""

import io
import pickle
import pickletools
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckptflow.containers.state_dict import find_weights
from ckptflow.containers.stored import MAX_RANK, Member, Stored, check_limit, extent, row_major
from ckptflow.containers.writer import Entry
from ckptflow.documents import as_type
from ckptflow.dtypes import DTYPES
from ckptflow.errors import InputError

MAX_PICKLE_BYTES = 16 << 20
MAX_PICKLE_OPS = 1_000_000  # a tensor takes about 30

_STORAGE_DTYPES = {dtype.torch_storage: name for name, dtype in DTYPES.items()} | {"UntypedStorage": "uint8"}


class Storage(NamedTuple):
    key: str
    dtype: str
    length: int

    @property
    def size(self) -> int:
        return self.length * DTYPES[self.dtype].size


class _Tensor(NamedTuple):
    """The arguments of one of torch's rebuilding functions, not yet checked."""

    kind: str
    arguments: tuple[Any, ...]


class _Inert:
    """Stands for any object that we do not need, and swallows whatever the pickle does to it."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Inert":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _OrderedDict(dict[Any, Any]):
    def __setstate__(self, _metadata: object) -> None:
        pass


class Unpickler(pickle.Unpickler):
    """Reads one pickle from `stream`, and collects the storages that it mentions."""

    def __init__(self, path: Path, stream: io.BytesIO) -> None:
        super().__init__(stream, encoding="latin-1")
        self._path, self._stream = path, stream
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return _OrderedDict
        if module in ("torch", "torch.storage", "torch.cuda") and (name in _STORAGE_DTYPES or name in DTYPES):
            return _STORAGE_DTYPES.get(name, name)
        if module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild_"):
            if name.startswith("_rebuild_parameter"):
                return lambda tensor, *_: tensor
            if name.startswith("_rebuild_from_type"):
                return lambda rebuild, _type, arguments, _state: rebuild(*arguments)
            return lambda *arguments: _Tensor(name, arguments)
        return _Inert

    def persistent_load(self, pid: Any) -> Storage | _Inert:
        if pid[0] != "storage" or pid[1] not in _STORAGE_DTYPES.values() or any(pid[5:]):
            return _Inert()
        storage = Storage(str(pid[2]), pid[1], range(pid[4]).stop)
        if self.storages.setdefault(storage.key, storage).size != storage.size or storage.length < 0:
            raise ValueError(f"storage {storage.key} has no single valid size")
        return storage

    def read(self) -> Any:
        start = self._stream.tell()
        try:
            # A dry run first: the C unpickler allocates whatever a damaged length or memo index asks for.
            for count, (op, argument, _) in enumerate(pickletools.genops(self._stream)):
                if count > MAX_PICKLE_OPS:
                    check_limit(self._path, "the pickle's instruction count", count, MAX_PICKLE_OPS)
                if op.name.endswith("PUT") and isinstance(argument, int):
                    check_limit(self._path, "a memo index of the pickle", argument, MAX_PICKLE_OPS)
            self._stream.seek(start)
            return self.load()
        except InputError:
            raise
        except Exception as error:  # the pickle module documents no closed list
            raise InputError(f"{self._path}: the pickle is damaged or cut short ({error})") from error


def place_tensors(path: Path, root: object, places: dict[str, tuple[int, Member | None]]) -> dict[str, Stored]:
    """The weights under `root`, given where each storage starts."""
    tensors = {}
    for name, (kind, arguments) in find_weights(path, root, _Tensor).items():
        storage, dtype, rest = None, None, ()
        if kind in ("_rebuild_tensor", "_rebuild_tensor_v2") and len(arguments) >= 4:
            storage, rest = arguments[0], arguments[6:]
            dtype = getattr(storage, "dtype", None)
        elif kind == "_rebuild_tensor_v3" and len(arguments) >= 7:
            storage, dtype, rest = arguments[0], arguments[6], arguments[7:]
        # `rest` holds the lazy negation and conjugation flags.
        if not isinstance(storage, Storage) or not isinstance(dtype, str) or dtype not in DTYPES or any(rest):
            raise InputError(
                f"{path}: {name} is not a plain dense tensor of a known dtype (it may be quantised, sparse, "
                "complex or without data); save the model's ordinary state_dict"
            )
        offset, shape, strides = as_type(
            arguments[1:4], tuple[int, tuple[int, ...], tuple[int, ...]], f"{path}: {name} is damaged"
        )
        item = DTYPES[dtype].size
        if (
            not len(shape) == len(strides) <= MAX_RANK
            or min((offset, *shape, *strides)) < 0
            or (offset + extent(shape, strides)) * item > storage.size
        ):
            raise InputError(f"{path}: {name} passes the end of its storage; the file is damaged")
        start, member = places[storage.key]
        tensors[name] = Stored(str(path), start + offset * item, dtype, shape, strides, member)
    return tensors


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
