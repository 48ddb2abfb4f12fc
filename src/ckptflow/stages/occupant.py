"""What lies where a result is to go, and whether it may be replaced."""

import os
import time
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from ckptflow.errors import InputError, own_errors, some
from ckptflow.records.checkpoint import Source
from ckptflow.records.digests import FileIdentity, identify
from ckptflow.records.manifest import MANIFEST, Manifest, is_unedited, read_manifest
from ckptflow.system.folders import files_under, is_deleted_but_open
from ckptflow.system.stamps import Stamp, stamp_of

_LITTER = (".DS_Store", f".{MANIFEST}.*.partial")
_COARSEST_TICK_NS = 2 * 10**9


class Occupant:
    """A file's digest is reused from one check to the next for as long as its stamp stays the same."""

    def __init__(self, folder: Path, owned: Collection[str] = ()) -> None:
        """`owned` names the files that may be replaced even if they were edited."""
        self.folder, self._owned = folder, set(owned)
        self._digests: dict[tuple[Path, Stamp], FileIdentity] = {}

    def manifest(self) -> Manifest | None:
        try:
            return read_manifest(self.folder)
        except (InputError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def foreign_files(self) -> list[str]:
        """Those that ckptflow did not write, or that have changed since."""
        paths = {
            str(path.relative_to(self.folder)): path
            for path in files_under(self.folder)
            if not is_deleted_but_open(path) and not any(fnmatch(path.name, litter) for litter in _LITTER)
        }
        names = sorted(paths.keys() - self._owned)
        if not names or not (manifest := self.manifest()):
            return names
        if unlisted := [name for name in names if name != MANIFEST and name not in manifest.files]:
            return unlisted  # which spares reading the rest
        return [name for name in names if not self._is_as_written(paths[name], manifest.files.get(name))]

    def _is_as_written(self, path: Path, written: FileIdentity | None) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if written is None:
            return is_unedited(path)
        if (stamp := stamp_of(path)).size != written.size:
            return False
        # A second write within one tick of the file system's clock would leave the stamp as it is.
        is_settled = time.time_ns() - stamp.ctime_ns > _COARSEST_TICK_NS
        found = self._digests.get((path, stamp)) or identify(path)
        if is_settled:
            self._digests[path, stamp] = found
        return found == written

    @own_errors()
    def check_replaceable(self, source: Source) -> None:
        folder = self.folder
        if not os.path.lexists(folder):
            return
        if not folder.is_dir() or folder.is_symlink():
            raise InputError(f"{folder}: is a file or a link, and a result is a folder; move it or choose another name")
        real = folder.resolve()
        for path in source.checkpoint.paths:
            if path.resolve().is_relative_to(real) or path.parent.resolve().is_relative_to(real):
                raise InputError(
                    f"{folder}: holds the source ({path.name}), which is never overwritten; choose another folder"
                )
        if foreign := self.foreign_files():
            raise InputError(
                f"{folder}: holds files that ckptflow did not write, or that have changed since ({some(foreign)}); "
                "move them away or choose another folder"
            )
