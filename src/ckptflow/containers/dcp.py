"""torch.distributed.checkpoint: a pickled table of chunks, each of which is a whole torch zip within a rank's file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ckptflow.containers.inert_pickle import InertUnpickler, Name
from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.containers.state_dict import find_weights
from ckptflow.containers.stored import Size, Sizes, Stored, check_limit, check_name, check_shape, damaged, truncated
from ckptflow.containers.torch_zip import read_file
from ckptflow.errors import InputError, some

MAX_METADATA_BYTES = 256 << 20


class _Box(msgspec.Struct):
    offsets: Sizes
    sizes: Sizes


class _Entry(msgspec.Struct):
    size: Sizes | None = None  # None for an object that is no tensor
    chunks: list[_Box] = []


class _Key(msgspec.Struct, frozen=True):
    fqn: str
    offset: Sizes | None = None


class _Place(msgspec.Struct):
    relative_path: str
    offset: Size
    length: Size
    transform_descriptors: list[str] | None = None


class _Metadata(msgspec.Struct):
    state_dict_metadata: dict[str, _Entry]
    storage_data: dict[Any, _Place]
    planner_data: dict[str, tuple[str | int, ...]] | None = None  # each name as keys of the nested state dict


class _Unpickler(InertUnpickler):
    """An object becomes a dict of its attributes."""

    max_ops = MAX_METADATA_BYTES // 2

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        return arguments[0] if function == Name("torch", "Size") else {}

    def persistent(self, identity: object) -> object:
        return None

    def result(self, code: str, argument: Any, operands: list[Any]) -> object:
        match code, operands:
            case "BUILD", [dict() as instance, dict() as state]:
                instance.update(state)
            case "SETITEM" | "SETITEMS", [dict() as table, dict(), *_]:
                keys = (msgspec.convert(key, _Key) for key in operands[1::2])
                table.update(zip(keys, operands[2::2], strict=True))
        return super().result(code, argument, operands)


class Chunked(NamedTuple):
    shape: tuple[int, ...]
    chunks: list[tuple[tuple[int, ...], Stored]]  # each with the index of its first value


def _read_metadata(path: Path) -> _Metadata:
    refuse_placeholder(path)
    check_limit(path, "the metadata's length", path.stat().st_size, MAX_METADATA_BYTES)
    try:
        return msgspec.convert(_Unpickler(path, path.read_bytes()).read(), _Metadata)
    except msgspec.ValidationError as error:
        raise damaged(path, f"not the metadata of a distributed checkpoint ({error})") from error


def _weight_names(path: Path, metadata: _Metadata) -> dict[str, str]:
    """The model's own name for each of its tensors -> the name with the trainer's prefix."""
    root: dict[str, Any] = {}
    for name, entry in metadata.state_dict_metadata.items():
        *outer, last = map(str, (metadata.planner_data or {}).get(name) or [name])
        node: Any = root
        for key in outer:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if entry.size is not None and isinstance(node, dict):
            node[last] = name
    return find_weights(path, root, str)


def read_tensors(path: Path, files: Mapping[str, Path]) -> dict[str, Chunked]:
    """The model's tensors, given `.metadata` and the files beside it. The optimizer's chunks are never opened."""
    metadata = _read_metadata(path)
    names = _weight_names(path, metadata)
    wanted = set(names.values())
    needed = {place.relative_path for key, place in metadata.storage_data.items() if getattr(key, "fqn", "") in wanted}
    if missing := sorted(needed - files.keys()):
        raise InputError(
            f"{path.parent}: a rank's file is missing: {some(missing)}; copy it from the node that wrote it"
        )

    def chunk(name: str, box: _Box) -> Stored:
        if not (place := metadata.storage_data.get(_Key(name, box.offsets))):
            raise damaged(path, f"it does not say where the chunk of {name} at {list(box.offsets)} lies")
        file, end = files[place.relative_path], place.offset + place.length
        if place.transform_descriptors or file.suffix == ".safetensors":
            encoding = some(place.transform_descriptors or ["safetensors"])
            raise InputError(f"{file}: is written with {encoding}; save it with torch's default FileSystemWriter")
        if end > file.stat().st_size:
            raise truncated(file, end)
        archive = read_file(file, end)
        if (stored := archive.tensor(name, archive.root)).shape != box.sizes or stored.offset < place.offset:
            raise InputError(f"{file}: disagrees with {path.name} about {name}; take every file from the same save")
        return stored

    tensors = {}
    for own_name, name in names.items():
        entry = metadata.state_dict_metadata[name]
        check_name(path, name)
        check_shape(path, name, shape := entry.size or ())
        tensors[own_name] = Chunked(shape, [(box.offsets, chunk(name, box)) for box in entry.chunks if all(box.sizes)])
    return tensors
