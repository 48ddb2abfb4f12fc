"""What this process may use, and what it has used."""

import os
import resource
import sys
import time

import msgspec

_STARTED = time.monotonic()


def usable_threads(granted: int | None = None) -> int:
    """No more than the cores that the process may run on, whatever `--cores` says."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(granted or cores, cores))


class Usage(msgspec.Struct, frozen=True):
    seconds: float
    peak_bytes: int


def usage_so_far() -> Usage:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Usage(time.monotonic() - _STARTED, peak if sys.platform == "darwin" else peak * 1024)
