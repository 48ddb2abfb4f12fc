"""torch's form before 1.6: five pickles, then each storage behind its length. Read, never written."""

import io
from pathlib import Path

from ckptflow.containers.stored import Member, Stored, check_spans
from ckptflow.containers.torch_pickle import MAX_PICKLE_BYTES, Unpickler, place_tensors
from ckptflow.errors import InputError


def read_tensors(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        stream = io.BytesIO(file.read(MAX_PICKLE_BYTES))
        _magic, _version, system = (Unpickler(path, stream).read() for _ in range(3))
        unpickler = Unpickler(path, stream)
        root, keys = unpickler.read(), Unpickler(path, stream).read()
        if not isinstance(system, dict) or system.get("little_endian") is not True:
            raise InputError(f"{path}: damaged, or saved on a big-endian machine")
        if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(unpickler.storages):
            raise InputError(f"{path}: its list of storages disagrees with its tensors; the file is damaged")
        places: dict[str, tuple[int, Member | None]] = {}
        end = stream.tell()
        for key in map(str, keys):
            places[key] = (end + 8, None)
            end += 8 + unpickler.storages[key].size
        check_spans(path, [(0, end, "the storages")], exact=True)
        for key, (start, _) in places.items():
            file.seek(start - 8)
            if int.from_bytes(file.read(8), "little") != unpickler.storages[key].length:
                raise InputError(f"{path}: storage {key} has not the length that the pickle says; the file is damaged")
    return place_tensors(path, root, places)
