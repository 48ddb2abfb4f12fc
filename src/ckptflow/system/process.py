"""Settings for a process that is ours alone, which the Python API must not impose on its caller."""

import atexit
import gc
import io
import signal
import sys
from typing import Any


def act_as_command() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up after `scancel` as after Ctrl-C
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under `nohup`
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # Collecting while torch and transformers are imported, and again at exit, costs seconds and frees nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    _outlive_readers()


class _Output(io.FileIO):
    """Drops what cannot be written for one of the `harmless` reasons."""

    def __init__(self, descriptor: int, harmless: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._harmless = harmless

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except self._harmless:
            return len(data)


def _outlive_readers() -> None:
    """`convert | head -1` finishes its work, and its exit status says how the work went."""
    for name, harmless in (("stdout", BrokenPipeError), ("stderr", OSError)):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            output = io.BufferedWriter(_Output(stream.fileno(), harmless))
            setattr(sys, name, io.TextIOWrapper(output, stream.encoding, stream.errors, line_buffering=True))
