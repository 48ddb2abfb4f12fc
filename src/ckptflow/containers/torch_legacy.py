"""torch's form before 1.6: five pickles, then each storage behind its length. Read, never written."""

from pathlib import Path

from ckptflow.containers.inert_pickle import MAX_PICKLE_BYTES
from ckptflow.containers.stored import Member, Stored, check_spans, damaged
from ckptflow.containers.torch_pickle import TorchFile, Unpickler


def read_tensors(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        unpickler = Unpickler(path, file.read(MAX_PICKLE_BYTES))
        _magic, _version, system, root, keys = (unpickler.read() for _ in range(5))
        if not isinstance(system, dict) or system.get("little_endian") is not True:
            raise damaged(path, "it does not say that it is little-endian")
        is_text = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        if not is_text or sorted(keys) != sorted(unpickler.storages):
            raise damaged(path, "its list of storages disagrees with its tensors")
        places: dict[str, tuple[int, Member | None]] = {}
        end = unpickler.stream.tell()
        for key in keys:
            places[key] = (end + 8, None)
            end += 8 + unpickler.storages[key].size
        check_spans(path, [(0, end, "the storages")])
        for key, (start, _) in places.items():
            file.seek(start - 8)
            if int.from_bytes(file.read(8), "little") != unpickler.storages[key].length:
                raise damaged(path, f"storage {key} has not the length that the pickle says")
    return TorchFile(path, root, places).weights()
