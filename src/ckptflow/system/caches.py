"""A place for the libraries' caches where the home folder is read-only, as it is in many containers."""

import os
import tempfile
from pathlib import Path

from ckptflow.system.folders import can_create


def use_writable_cache(fallback: Path | None = None) -> None:
    """Points this process and its children at `fallback`, or else at the temporary folder, if ~/.cache is read-only."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 - never raises
    if usual.is_absolute() and can_create(usual):
        return
    cache = fallback.absolute() if fallback and can_create(fallback) else _private_temporary_folder()
    if cache is None:
        return
    os.environ["XDG_CACHE_HOME"] = str(cache)
    os.environ.setdefault("MPLCONFIGDIR", str(cache / "matplotlib"))
    if "HF_HOME" not in os.environ:  # the models and the login that are there already can still be read
        hub_home = usual / "huggingface"
        if os.access(hub_home / "hub", os.R_OK):
            os.environ["HF_HOME"] = str(hub_home)
        elif os.access(hub_home / "token", os.R_OK):
            os.environ.setdefault("HF_TOKEN_PATH", str(hub_home / "token"))


def _private_temporary_folder() -> Path | None:
    """Caches hold code, so a folder that another user made or can write in will not do."""
    try:
        folder = Path(tempfile.gettempdir(), f"ckptflow-cache-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else Path(tempfile.mkdtemp())
    except OSError:  # most conversions need no cache
        return None
