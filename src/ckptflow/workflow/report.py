"""`results/report.html`: one self-contained page with a row for each result, and plots."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ckptflow.records.checkpoint import Origin
from ckptflow.records.digests import new_digest
from ckptflow.records.documents import read_record, to_json
from ckptflow.records.units import readable_size
from ckptflow.system.machine import Usage
from ckptflow.verification.record import Record
from ckptflow.workflow.builds import VERIFY_USAGE, Saved
from ckptflow.workflow.places import ResultPlaces


class Row(NamedTuple):
    key: str
    saved: Saved
    record: Record
    verify_usage: Usage


def _revision(origin: Origin) -> str:
    return (origin.commit or new_digest(to_json(origin.files)).hexdigest())[:12]


def _plots(rows: list[Row]) -> dict[str, str]:
    by_model: dict[str, dict[str, Record]] = defaultdict(dict)
    for row in rows:
        if row.record.function:
            model, _, label = row.key.partition("/")
            by_model[model][label] = row.record
    if not by_model:
        return {}
    from ckptflow.workflow.plots import error_plots

    return {model: error_plots(records) for model, records in by_model.items()}


def write_report(keys: Sequence[str], path: Path, failures: Mapping[str, str] | None = None) -> None:
    rows = [
        Row(
            key,
            read_record(places.saved, Saved),
            read_record(places.verified, Record),
            read_record(places.file(VERIFY_USAGE), Usage),
        )
        for key in keys
        if (places := ResultPlaces(key)).verified.exists() and places.saved.exists()
    ]
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"size": readable_size, "revision": _revision}
    page = environment.get_template("report.html").render(rows=rows, plots=_plots(rows), failures=failures or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
