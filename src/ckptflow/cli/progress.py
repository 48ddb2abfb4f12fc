"""Progress, on standard error: a bar on a terminal, and a few plain lines in a log."""

import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click

from ckptflow.records.units import readable_size

_LOG_STEPS = 4


class Meter:
    """Starts afresh after each completion, so that one meter serves several results in turn."""

    def __init__(self, line: Callable[[int, int], str], **bar_style: Any) -> None:
        self._line, self._bar_style = line, bar_style
        self._bar: Any = None
        self._logged, self._done = 0, 0

    def __call__(self, done: int, total: int) -> None:
        if done == self._done:
            return
        if done < self._done:
            self.close()
        self._done = done
        if sys.stderr.isatty():
            self._draw(done, total)
        elif (step := done * _LOG_STEPS // max(total, 1)) > self._logged:
            self._logged = step
            click.echo(self._line(done, total), err=True)
        if done >= total:
            self.close()

    def _draw(self, done: int, total: int) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=total, **self._bar_style)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._logged = None, 0


def writing() -> closing[Meter]:
    def line(done: int, total: int) -> str:
        return f"wrote {readable_size(done)} of {readable_size(total)}"

    return closing(Meter(line, desc="writing", unit="B", unit_scale=True))


def verifying() -> closing[Meter]:
    def line(done: int, total: int) -> str:
        return f"verified {done * 100 // max(total, 1)}%"

    return closing(Meter(line, desc="verifying", bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]"))
