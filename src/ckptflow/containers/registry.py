"""Picks a container's reader or writer."""

from pathlib import Path

from ckptflow.containers import flat, gguf, safetensors, torch_legacy, torch_zip
from ckptflow.containers.sniff import container_of
from ckptflow.containers.stored import Stored
from ckptflow.containers.writer import Writer
from ckptflow.errors import InputError

WRITERS: dict[str, type[Writer]] = {
    "safetensors": safetensors.SafetensorsWriter,
    "torch-zip": torch_zip.TorchZipWriter,
    "flat": flat.FlatWriter,
    "gguf": gguf.GgufWriter,
}
_STATE_DICT_READERS = {
    "safetensors": safetensors.read_tensors,
    "torch-zip": torch_zip.read_tensors,
    "torch-legacy": torch_legacy.read_tensors,
}


def read_state_dict(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors or torch file, whatever its suffix says."""
    container = container_of(path)
    if container not in _STATE_DICT_READERS:
        raise InputError(f"{path}: is a {container} file, not safetensors or torch; name it as the source")
    return _STATE_DICT_READERS[container](path)
