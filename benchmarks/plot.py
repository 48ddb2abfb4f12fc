"""The chart in docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure as Chart

from benchmarks.measure import Figure


def plot(measured: Mapping[str, Mapping[str, Figure]], path: Path) -> None:
    routes = {
        name: figures for name, figures in measured.items() if "cp" in figures and ":" not in name and len(figures) > 2
    }
    series = {
        "cp": ("#9aa4ae", [figures["cp"].seconds for figures in routes.values()]),
        "ckptflow": ("#0969da", [figures["ckptflow"].seconds for figures in routes.values()]),
        "fastest peer": (
            "#d4720b",
            [min(f.seconds for f in list(figures.values())[2:]) for figures in routes.values()],
        ),
    }
    with rc_context({"font.size": 9, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}):
        axes = Chart(figsize=(8, 1 + 0.36 * len(routes)), layout="constrained").subplots()
        for n, (label, (colour, seconds)) in enumerate(series.items()):
            axes.barh([row + 0.27 * (n - 1) for row in range(len(routes))], seconds, 0.27, color=colour, label=label)
        axes.set_yticks(range(len(routes)), list(routes))
        axes.set(xlabel="seconds, flushed to disk", ylim=(len(routes) - 0.4, -0.6))
        axes.legend(loc="lower right")
        axes.figure.savefig(path, metadata={"Date": None})
