"""Work that is done early, while the main work waits for the disk."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from ckptflow.system.machine import usable_threads

_WINDOW_SECONDS = 0.15
_BUSY_SHARE = 0.6  # of the cores. Above it the main work is not waiting, and a second job would only slow it
# By default, a thread that returns from a read or a write waits up to 5 ms for a busy one to let it run.
_SWITCH_SECONDS = 1e-4


class HeadStart:
    """`work` must be something that the caller repeats anyway, such as an import. Its errors are left to show then."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._thread = work, Thread(target=self._attempt)
        self._window: tuple[float, float] | None = None  # when it began, by the wall's clock and the processor's

    def _attempt(self) -> None:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            with suppress(Exception):
                self._work()
        finally:
            sys.setswitchinterval(usual)

    def start_if_idle(self) -> None:
        """Call this often from the main work."""
        now = time.monotonic(), time.process_time()
        self._window = self._window or now
        elapsed, used = now[0] - self._window[0], now[1] - self._window[1]
        if self._thread.ident or elapsed < _WINDOW_SECONDS:
            return
        self._window = now
        if used < _BUSY_SHARE * usable_threads() * elapsed:
            with suppress(RuntimeError):  # the system has no thread to spare
                self._thread.start()

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()
