"""Prints a Markdown table of times, each with its ratio to ckptflow's."""

import tempfile
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.cases import SUITES
from benchmarks.measure import interleaved
from benchmarks.sources import Sources

parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", default=list(SUITES), help=f"any of: {', '.join(SUITES)}")
parser.add_argument("--only", default="", help="run the cases whose name contains this")
parser.add_argument("--rounds", type=int, default=3, help="the 7b suite always runs once")
parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "ckptflow-bench"), help="needs 80 GB")
parser.add_argument("--plot", type=Path, help="write an SVG chart of the conversions here")
arguments = parser.parse_args()

arguments.folder.mkdir(parents=True, exist_ok=True)
sources, measured = Sources(arguments.folder.absolute()), {}
print("| Case | Command | Seconds | ÷ first | Peak MiB |\n|---|---|--:|--:|--:|")
for suite in arguments.suites:
    for name, case in SUITES[suite].items():
        if arguments.only in name:
            rounds = 1 if suite == "7b" else arguments.rounds
            figures = measured[name] = interleaved(case(sources), sources.folder / "scratch", rounds)
            first = next(iter(figures.values())).seconds
            for n, (command, (seconds, peak, _)) in enumerate(figures.items()):
                print(
                    f"| {'' if n else name} | {command} | {seconds:.2f} | {seconds / first:.2f} | {peak} |", flush=True
                )
if arguments.plot:
    from benchmarks.plot import plot

    plot(measured, arguments.plot)
