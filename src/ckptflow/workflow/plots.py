"""The report's figure for one model: error by layer, and drift by dtype."""

import io
from base64 import b64encode
from collections.abc import Mapping

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ckptflow.verification.record import Record

_ERROR_FLOOR, _KL_FLOOR = 1e-9, 1e-12  # a log scale has no zero


def error_plots(records: Mapping[str, Record]) -> str:
    """An SVG image as a data URL. `records` are by format/dtype."""
    with rc_context({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "ckptflow"}):
        figure = Figure(figsize=(12, max(3.2, 0.3 * len(records))), layout="constrained")
        layers, drifts = figure.subplots(1, 2)
        for n, (label, record) in enumerate(records.items()):
            assert record.function and record.drift
            for errors, style in ((record.drift.layer_errors, "o-"), (record.function.layer_errors, ":")):
                layers.semilogy([max(error, _ERROR_FLOOR) for error in errors], style, color=f"C{n}", markersize=3)
            bar = drifts.barh(label, max(record.drift.kl, _KL_FLOOR), color=f"C{n}", height=0.6, log=True)
            drifts.bar_label(bar, [f"{record.drift.kl:.1g}, top-1 {record.drift.top1:.0%}"], padding=4)
        layers.set(title="Error by layer: as stored (solid) and before rounding (dotted)", xlabel="layers passed")
        layers.set_ylabel(f"relative error (0 is drawn at {_ERROR_FLOOR:g})")
        layers.xaxis.set_major_locator(MaxNLocator(integer=True))
        drifts.set(title="Drift by dtype", xlabel="KL(source ‖ stored), nats", xlim=(_KL_FLOOR / 3, 1e4))
        drifts.invert_yaxis()
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
