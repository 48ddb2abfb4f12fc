"""Settings for a process that is ours alone, which the Python API must not impose on its caller."""

import atexit
import gc
import signal


def act_as_command() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up after `scancel` as after Ctrl-C
    # Collecting while torch and transformers are imported, and again at exit, costs seconds and frees nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
