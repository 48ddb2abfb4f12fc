"""`@kernel`: a function that numba compiles on its first call, and keeps on disk wherever it can."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from numba import njit
from numba.core import caching, event


class _Cache(caching.FunctionCache):
    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a home folder over its quota must not stop a conversion
            super().save_overload(signature, compiled)


class _Announcer(event.Listener):
    """Says once why a first run stands still."""

    has_spoken = False

    def on_start(self, started: Any) -> None:
        dispatcher = started.data["dispatcher"]
        if self.has_spoken or not hasattr(dispatcher, "is_kept"):
            return
        self.has_spoken = True
        later = "later runs reuse them" if dispatcher.is_kept else "a writable NUMBA_CACHE_DIR would keep them"
        logging.getLogger("ckptflow").warning(f"compiling the numeric kernels that this run needs; {later}")

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


@cache
def _sources_digest(folder: Path) -> str:
    paths = sorted({*folder.glob("*.py"), Path(__file__).with_name("lanes.py")})
    return xxhash.xxh32_hexdigest(b"".join(path.read_bytes() for path in paths))


def kernel(function: Callable[..., Any]) -> Any:
    """Without fast math, so the same bits on every processor. It may call `lanes`, and what its own folder holds."""
    # numba would notice a change to the kernel's own file only, and go on running a helper from before an upgrade.
    function.__qualname__ = f"{function.__name__}_{_sources_digest(Path(function.__code__.co_filename).parent)}"
    dispatcher: Any = njit(nogil=True, error_model="numpy")(function)
    try:
        dispatcher._cache, dispatcher.is_kept = _Cache(function), True
    except RuntimeError:  # neither the installation nor the home folder is writable
        dispatcher.is_kept = False
    return dispatcher
