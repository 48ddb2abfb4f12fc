"""The chart in docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure as Chart

from benchmarks.measure import DISK, Figure


def plot(measured: Mapping[str, Mapping[str, Figure]], path: Path) -> None:
    routes = {name: figures for name, figures in measured.items() if name.startswith("verified") and DISK in figures}

    def fastest_peer(figures: Mapping[str, Figure]) -> float:
        return min(figure.seconds for name, figure in figures.items() if name != DISK and "ckptflow" not in name)

    series = {
        "the disk's limit": ("#9aa4ae", [figures[DISK].seconds for figures in routes.values()]),
        "ckptflow, verified": ("#0969da", [figures["ckptflow"].seconds for figures in routes.values()]),
        "the peer, unchecked": ("#d4720b", list(map(fastest_peer, routes.values()))),
    }
    with rc_context({"font.size": 9, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}):
        axes = Chart(figsize=(8, 1 + 0.36 * len(routes)), layout="constrained").subplots()
        for n, (label, (colour, seconds)) in enumerate(series.items()):
            axes.barh([row + 0.27 * (n - 1) for row in range(len(routes))], seconds, 0.27, color=colour, label=label)
        axes.set_yticks(range(len(routes)), [name.removeprefix("verified: ") for name in routes])
        axes.set(xlabel="seconds, flushed to disk", ylim=(len(routes) - 0.4, -0.6))
        axes.legend(loc="lower right")
        axes.figure.savefig(path, metadata={"Date": None})
