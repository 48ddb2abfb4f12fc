"""Runs commands in turn, each to a fresh folder, and takes the median of their times."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[object]


class Figure(NamedTuple):
    seconds: float
    peak_mib: int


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
    shutil.rmtree(folder)
    return Figure(seconds, usage.ru_maxrss // 1024)


def interleaved(commands: Mapping[str, Command], scratch: Path, rounds: int) -> dict[str, Figure]:
    shutil.rmtree(scratch, ignore_errors=True)
    runs = [{name: _once(command, scratch) for name, command in commands.items()} for _ in range(rounds)]
    return {
        name: Figure(statistics.median(run[name].seconds for run in runs), max(run[name].peak_mib for run in runs))
        for name in commands
    }
