"""What each job asks a scheduler for, from the model's size. Memory and time grow with each attempt."""

from collections.abc import Callable, Sized
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ckptflow.workflow.paths import SourcePaths
from ckptflow.workflow.state import read_if_valid

if TYPE_CHECKING:
    from ckptflow.plan.index import Index

_MIB = 1 << 20
_SAVE_MIB, _VERIFY_MIB = 768, 1024  # the documented bounds, and room for the interpreter that starts the job
_VALUES_PER_MINUTE = {"save": 1e9, "verify": 3e8}  # what a slow shared file system still manages
_FLOATS = ("native", "float32", "float16", "bfloat16")
_MOST_CLUSTER_THREADS = 16  # a request that no node can meet is refused


class Size(msgspec.Struct, frozen=True):
    values: int = 0
    module_values: int = 0


def size_of(index: "Index") -> Size:
    return Size(index.model.values, index.model.largest_module_values)


def _size(wildcards: Any) -> Size:
    """Snakemake asks again once `load` has run."""
    return read_if_valid(SourcePaths(wildcards.model, wildcards.source).size, Size) or Size()


def threads(workflow: Any, outdated: Sized) -> Callable[[Any], int]:
    """A cast waits for the disk, so a few threads suffice. Quantising is bound by arithmetic, and can use them all."""

    def count(wildcards: Any) -> int:
        values, quantises = _size(wildcards).values, wildcards.dtype not in _FLOATS
        by_size = 1 if values < 5e7 else 2 if values < 5e8 else 4 if values < 2e10 else 8
        if not (workflow.is_main_process and workflow.local_exec):
            return min(2 * by_size, _MOST_CLUSTER_THREADS) if quantises and by_size > 1 else by_size
        # Results side by side use the cores better than one after another: each job starts with seconds on one core.
        cores = int(workflow.cores or 1)
        share = max(cores // max(len(outdated), 1), min(by_size, cores // 2), 1)
        return share if quantises else min(share, 2 * by_size)

    return count


def save_priority(wildcards: Any) -> int:
    """The slow saves go first, so that the run does not end with one of them alone on a single core."""
    return int(wildcards.dtype not in _FLOATS)


def save_memory(wildcards: Any, attempt: int) -> int:
    return _SAVE_MIB * attempt


def verify_memory(wildcards: Any, attempt: int) -> int:
    """lit-llama's repeated K/V heads and padding can double a module."""
    module_bytes = 4 * _size(wildcards).module_values * (2 if wildcards.format == "lit-llama" else 1)
    return (_VERIFY_MIB + ceil(module_bytes / _MIB)) * attempt


def minutes(stage: str) -> Callable[[Any, int], int]:
    return lambda wildcards, attempt: (5 + ceil(_size(wildcards).values / _VALUES_PER_MINUTE[stage])) * attempt


def limit_local_memory(workflow: Any) -> None:
    """Snakemake heeds a job's `mem_mb` only if it is told the machine's. The user's `--resources` wins."""
    is_local_run = workflow.executor_plugin and workflow.local_exec and not workflow.dryrun
    if is_local_run and not any(name in workflow.global_resources for name in ("mem", "mem_mb", "mem_mib")):
        workflow.register_resource("mem_mb", _available_memory_mb())


def _available_memory_mb() -> int:
    """What the machine has free, or the limit of this process's container or cluster job if that is less."""
    import psutil

    limits = [int(psutil.virtual_memory().available)]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = Path("/sys/fs/cgroup", controllers), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # no such controller, or "max"
                    limits.append(int((root / folder.relative_to("/") / name).read_text()))
    return max(min(limits) // _MIB, 1)
