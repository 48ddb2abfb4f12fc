"""Which folders `convert -o` names, and what a result replaced there."""

import os
import shlex
from pathlib import Path

from ckptflow.errors import InputError
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Target
from ckptflow.stages.occupant import Occupant
from ckptflow.stages.options import parse_path

_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".pth", ".pt", ".bin")


def _check_is_no_file_name(output: str) -> None:
    stem, suffix = os.path.splitext(output)  # noqa: PTH122 - Path would drop a final slash
    if suffix.lower() in _WEIGHT_SUFFIXES and not parse_path(output).is_dir():
        raise InputError(
            f"{output}: this names a file, but a result is a folder that holds the weights and their manifest; "
            f"write `-o {shlex.quote(stem)}`, or `-o {shlex.quote(output + '/')}` for a folder of this very name"
        )


def places(output: str, targets: list[Target], *, by_dtype: bool) -> dict[Target, str]:
    """Each target's folder, spelled as the user spelled `output`."""
    if not output:
        raise InputError("the output folder's name is empty; name a new folder")
    _check_is_no_file_name(output)
    if by_dtype and Occupant(parse_path(output)).manifest():
        raise InputError(
            f"{output}: is a result itself, and several dtypes need a folder to hold one result each; "
            "delete it or choose another folder"
        )
    found = {target: os.path.join(output, target.dtype) if by_dtype else output for target in targets}  # noqa: PTH118
    for folder in map(parse_path, found.values()):
        if Path.cwd().is_relative_to(folder) or os.path.ismount(folder):
            raise InputError(f"{folder}: is in use as a working folder or mount point; name a new folder inside it")
    return found


def replacement_notes(old: Manifest | None, new: Manifest) -> list[str]:
    """Converting the same thing again needs no word."""
    if old is None:
        return []
    if (old.target.format, old.target.dtype) != (new.target.format, new.target.dtype):
        return [f"this replaced the earlier result in the folder, which was {old.target.format} in {old.target.dtype}"]
    if old.source.address != new.source.address or old.source.files.items() - new.source.files.items():
        return ["this replaced the earlier result in the folder, which was made from other files"]
    return []
