"""`results/report.html`: one self-contained page that says which result of each model to ship."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf, log10
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ckptflow.records.digests import new_digest
from ckptflow.records.documents import to_json
from ckptflow.records.manifest import Manifest
from ckptflow.records.privacy import without_paths
from ckptflow.records.units import readable_size
from ckptflow.verification.record import Drift
from ckptflow.workflow import charts, state, training_runs
from ckptflow.workflow.charts import Axis, Chart, Point
from ckptflow.workflow.paths import ResultPaths
from ckptflow.workflow.state import Published, Verified


class Cost(NamedTuple):
    """What rounding cost, in words. A result has the first cost whose two limits it keeps."""

    word: str
    meaning: str
    most_kl: float
    least_top1: float
    style: str


COSTS = (
    Cost("none", "it predicts what the source does", 1e-4, 0.98, "good"),
    Cost("negligible", "nobody is likely to notice", 0.01, 0.9, "good"),
    Cost("slight", "it now and then words things differently", 0.06, 0.8, "good"),
    Cost("noticeable", "its answers are measurably worse", 0.25, 0.65, "fair"),
    Cost("severe", "it is no longer the same model", inf, 0, "poor"),
)
_KL_TITLE = "KL in nats (lower is better)"
_MOST_RESULTS_IN_DETAIL = 100  # beyond which the charts that say least are left out, to keep the page small


@dataclass(frozen=True)
class Row:
    published: Published
    manifest: Manifest
    verified: Verified

    @property
    def label(self) -> str:
        return self.published.build.key.partition("/")[2]

    @property
    def drift(self) -> Drift | None:
        """Only if it was measured on text: on random tokens it ranks dtypes wrongly."""
        drift = self.verified.record.drift
        return drift if drift and drift.sample != "random" else None

    @property
    def cost(self) -> Cost | None:
        if not (drift := self.drift):
            return None
        return next(cost for cost in COSTS if drift.kl <= cost.most_kl and drift.top1 >= cost.least_top1)

    @property
    def why_unmeasured(self) -> str:
        record = self.verified.record
        if record.drift:
            return "unknown: there was no tokenizer to read a text with"
        return "unknown: the model was not run" if record.level == "full" else f"unknown: `verify` is {record.level}"


@dataclass(frozen=True)
class ModelSection:
    name: str
    rows: list[Row]  # smallest first

    @property
    def source(self) -> str:
        origin, written = self.rows[0].manifest.source, self.rows[0].published.written
        return origin.address or written.source_name

    @property
    def revision(self) -> str:
        origin = self.rows[0].manifest.source
        return (
            f"commit {origin.commit[:12]}"
            if origin.commit
            else f"digest {new_digest(to_json(origin.files)).hexdigest()[:12]}"
        )

    @property
    def choices(self) -> list[Row]:
        """For each format, the smallest result whose cost is at most slight."""
        good = [row for row in self.rows if row.cost and row.cost.style == "good"]
        return sorted({row.manifest.target.format: row for row in reversed(good)}.values(), key=self.rows.index)

    @property
    def most_faithful(self) -> Row | None:
        return min(
            (row for row in self.rows if row.drift), key=lambda row: row.drift.kl if row.drift else inf, default=None
        )

    @property
    def notes(self) -> dict[str, list[str]]:
        labels = defaultdict(list)
        for row in self.rows:
            for note in dict.fromkeys(row.manifest.notes + row.verified.record.notes):
                labels[note].append(row.label)
        return labels

    def size_chart(self) -> Chart | None:
        measured = [(row, row.drift.kl, row.cost.style) for row in self.rows if row.drift and row.cost]
        if not measured:
            return None
        power = min(int(log10(max(self.rows[-1].manifest.size, 1000)) // 3), 4)
        one_format = len({row.manifest.target.format for row in self.rows}) == 1
        points = [
            Point(row.manifest.size / 1000**power, kl, row.manifest.target.dtype if one_format else row.label, style)
            for row, kl, style in measured
        ]
        sizes = Axis.linear(f"Size in {' kMGT'[power]}B", [0, *(point.x * 1.02 for point in points)])
        return Chart("Size against quality lost", sizes, _kl_axis(point.y for point in points), points, bands=_bands())

    def layer_chart(self) -> Chart | None:
        errors = {row.label: drift.layer_errors for row in self.rows if (drift := row.verified.record.drift)}
        if not (values := [error for line in errors.values() for error in line]):
            return None
        layers = Axis.linear("Layers passed", [0, max(map(len, errors.values())) - 1], whole_steps=True)
        relative = Axis.decades("Relative error of the hidden state", values, smallest=1e-5, least_top=0.01)
        return Chart(
            "Error by layer", layers, relative, lines={name: list(enumerate(line)) for name, line in errors.items()}
        )


@dataclass(frozen=True)
class RunSection:
    name: str
    checkpoints: dict[int, ModelSection]  # by step, ascending

    def _by_step(self) -> list[tuple[int, Row, Drift]]:
        """Only what was measured on the last step's text. A deleted checkpoint's figures may be of another."""
        found = [(step, row, row.drift) for step, model in self.checkpoints.items() for row in model.rows if row.drift]
        texts = [(drift.sample, drift.count, drift.tokens) for _, _, drift in found]
        return [each for each, text in zip(found, texts, strict=True) if text == texts[-1]]

    @property
    def source_perplexities(self) -> dict[int, float]:
        return {step: drift.source_perplexity for step, _, drift in self._by_step() if drift.source_perplexity}

    @property
    def best_step(self) -> int | None:
        perplexities = self.source_perplexities
        return min(perplexities, key=perplexities.__getitem__, default=None)

    def charts(self) -> list[Chart]:
        perplexity: dict[str, list[tuple[float, float]]] = defaultdict(list)
        kl: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for step, row, drift in self._by_step():
            kl[row.label].append((step, drift.kl))
            if drift.perplexity:
                perplexity[row.label].append((step, drift.perplexity))
        if not kl:
            return []
        steps = Axis.linear("Step", list(self.checkpoints), whole_steps=True)
        kl_axis = _kl_axis(y for line in kl.values() for _, y in line)
        drawn = [Chart("Quality lost, by step", steps, kl_axis, lines=kl, bands=_bands())]
        if perplexity:
            perplexity["source"] = list(self.source_perplexities.items())
            axis = Axis.linear("Perplexity (lower is better)", [y for line in perplexity.values() for _, y in line])
            drawn.insert(0, Chart("Perplexity, by step", steps, axis, lines=perplexity))
        return drawn


def _kl_axis(values: Iterable[float]) -> Axis:
    return Axis.decades(_KL_TITLE, list(values), smallest=COSTS[0].most_kl, least_top=1)


def _bands() -> list[tuple[float, float, str]]:
    tops = {cost.style: cost.most_kl for cost in COSTS}
    return list(zip([0, *tops.values()], tops.values(), tops, strict=False))


def _row(key: str) -> Row | None:
    result = ResultPaths(key)
    published, manifest = state.read_published(result), state.read_if_valid(result.manifest, Manifest)
    verified = published and state.read_if_valid(published.build.verified, Verified)
    return Row(published, manifest, verified) if published and manifest and verified else None


def _sections(rows: Iterable[Row]) -> tuple[list[RunSection], list[ModelSection]]:
    by_model = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.manifest.size, row.label)):
        by_model[row.published.run, row.published.build.result.model].append(row)
    by_run = defaultdict(list)
    for (run, name), its_rows in sorted(by_model.items(), key=lambda item: item[0][1]):
        by_run[run].append(ModelSection(name, its_rows))
    runs, models = [], by_run.pop(None, [])
    for run, checkpoints in by_run.items():
        by_step = {step: each for each in checkpoints if (step := training_runs.step(each.name, str(run))) is not None}
        if len(by_step) > 1:
            runs.append(RunSection(str(run), dict(sorted(by_step.items()))))
            checkpoints = [each for each in checkpoints if each not in by_step.values()]
        models += checkpoints  # a glob's matches need not be steps
    return runs, sorted(models, key=lambda model: re.sub(r"\d+", lambda digits: digits[0].zfill(12), model.name))


def write_report(keys: Sequence[str], path: Path, failures: Mapping[str, str] | None = None) -> None:
    """The page may be passed on, so every message loses its paths and tokens."""
    rows = [row for key in keys if (row := _row(key))]
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": readable_size, "number": charts.number, "public": without_paths}
    runs, models = _sections(rows)
    page = environment.get_template("report.html").render(
        runs=runs,
        models=models,
        count=len(rows),
        in_detail=len(rows) <= _MOST_RESULTS_IN_DETAIL,
        failures=failures or {},
        costs=COSTS,
        frame=charts,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(filter(None, map(str.strip, page.splitlines()))), encoding="utf-8", errors="replace")
