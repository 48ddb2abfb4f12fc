"""Runs commands in turn, each to a fresh folder, and takes the median of their times."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[object]

DISK = "the disk"


class Figure(NamedTuple):
    seconds: float
    peak_mib: int
    written: int  # bytes


def _once(command: Command, folder: Path) -> Figure:
    folder.mkdir()
    os.sync()
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        os.sync()  # every time includes getting the output to disk
        seconds, process.returncode = time.perf_counter() - started, status
        if status:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode()[-2000:]}")
    # By inode, since a workflow may hold one file under two names.
    written = {(status := path.lstat()).st_ino: status.st_size for path in folder.rglob("*")}
    shutil.rmtree(folder)
    return Figure(seconds, usage.ru_maxrss // 1024, sum(written.values()))


def _round(commands: Mapping[str, Command], scratch: Path) -> dict[str, Figure]:
    """With the limit of the disk, if the first command writes enough to measure it."""
    figures = {name: _once(command, scratch) for name, command in commands.items()}
    if (written := next(iter(figures.values())).written) > 50 << 20:
        figures[DISK] = _once([sys.executable, Path(__file__).with_name("disk.py"), written], scratch)
    return figures


def interleaved(commands: Mapping[str, Command], scratch: Path, rounds: int) -> dict[str, Figure]:
    shutil.rmtree(scratch, ignore_errors=True)
    runs = [_round(commands, scratch) for _ in range(rounds)]
    return {
        name: first._replace(
            seconds=statistics.median(run[name].seconds for run in runs),
            peak_mib=max(run[name].peak_mib for run in runs),
        )
        for name, first in runs[0].items()
    }
