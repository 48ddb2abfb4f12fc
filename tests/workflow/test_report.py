"""The report's advice and charts, from records with known figures."""

import re
from itertools import combinations

import pytest

from ckptflow.records.checkpoint import Origin
from ckptflow.records.digests import FileIdentity
from ckptflow.records.documents import to_json
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.system.machine import Usage
from ckptflow.verification.record import Drift, Record
from ckptflow.workflow.charts import Axis, Chart, Point
from ckptflow.workflow.paths import REPORT, BuildPaths
from ckptflow.workflow.report import write_report
from ckptflow.workflow.state import Content, Published, Verified, Written

# Size in MB, KL and top-1.
DTYPES = {
    "bfloat16": (2500, 0.0, 1.0),
    "q8_0": (1330, 0.0014, 0.97),
    "q5_k_m": (900, 0.012, 0.93),
    "q4_k_m": (780, 0.04, 0.89),
    "q4_0": (720, 1.36, 0.39),
}
VERDICT = "passed: logits within 1e-06 of the source's (tolerance 0.003), so it is converted rightly. " * 2


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(model, dtype, run=None, perplexity=30.0, sample="passage", note="llama.cpp also stops at <|endoftext|>"):
    (megabytes, kl, top1), usage = DTYPES[dtype], Usage(1.5, 10**8)
    build, files = (
        BuildPaths(f"{model}/gguf/{dtype}", "0", "0", "0", "full"),
        {"a": FileIdentity(megabytes * 10**6, "")},
    )
    errors = [kl * layer / 80 for layer in range(81)]
    drift = Drift(kl, top1, kl, errors, sample, [], 64, perplexity * (1 + kl), perplexity)
    for path, record in {
        build.result.manifest: Manifest(
            1, Origin("local"), None, Target("gguf", dtype), Overrides(), {}, {}, files, [note]
        ),
        build.verified: Verified(Record(True, "full", VERDICT, drift=drift), usage),
        build.result.published: Published(build, Written(files, {}, Content(0, ""), "", "my-tune", usage), "", run),
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(to_json(record))
    return build.key


def page(keys):
    write_report(keys, REPORT)
    return REPORT.read_text()


def test_the_advice_is_the_smallest_result_that_costs_little():
    html = page([publish("m", dtype, note="left /home/jane/<b>x.bin behind") for dtype in DTYPES])
    assert "Ship <b>gguf/q4_k_m</b> (780 MB, slight cost)" in html and "From my-tune" in html
    assert re.search(r'gguf/q4_0<.*?>1\.36<.*?>39\.0%.*?<b class="poor">severe', html, re.S)
    assert sorted(re.findall(r'<text class="label"[^>]*>(\w+)', html)) == sorted(DTYPES)
    assert re.findall(r'<text x="56"[^>]*>([^<]+)', html)[:6] == ["≤0.0001", "0.001", "0.01", "0.1", "1", "10"]
    assert "left &lt;b&gt;x.bin behind" in html and "jane" not in html
    assert "http" not in html, "the page must need nothing else"


def test_nothing_is_advised_on_a_severe_cost_or_on_random_tokens():
    html = page([publish("bad", "q4_0"), publish("blind", "q8_0", sample="random")])
    assert "Ship <b>" not in html and "Build a larger dtype" in html and "there was no tokenizer" in html


def training_run(steps):
    perplexities = {100 * n: 20 + (n - 0.6 * steps) ** 2 / steps for n in range(1, steps + 1)}
    return [publish(f"r-checkpoint-{n}", dtype, "r", value) for n, value in perplexities.items() for dtype in DTYPES]


def test_a_training_run_is_drawn_by_step():
    html = page([publish("r-checkpoint-50", "q8_0", "r", perplexity=3, sample="text"), *training_run(15)])
    assert "Step 900 has the lowest perplexity, 20." in html, "another text's perplexity does not compare"
    source = re.search(r'<polyline class="source" points="([^"]+)"', html)[1]
    xs, ys = zip(*(map(int, point.split(",")) for point in source.split()), strict=True)
    assert len(xs) == 15 and list(xs) == sorted(xs) and ys[8] == max(ys) > ys[0]


@pytest.mark.parametrize(
    "keys",
    [
        lambda: training_run(100),
        lambda: [publish(f"m{n}", dtype) for n in range(250) for dtype in ("q8_0", "q4_0")],
        lambda: [publish(f"m{n}", "q8_0") for n in range(500)],
    ],
    ids=["a run", "pairs", "single results"],
)
def test_500_results_take_less_than_2_megabytes(keys):
    assert "500 results" in page(keys())
    assert REPORT.stat().st_size < 2e6


def test_the_labels_of_crowded_points_stay_apart():
    points = [Point(10 + n / 100, 0, f"dtype-{n}", "good") for n in range(8)]
    labels = Chart("", Axis.linear("", [0, 10.1]), Axis.decades("", [0], 1e-4, 1), points).labels()
    assert all(a.anchor != b.anchor or abs(a.y - b.y) >= 13 for a, b in combinations(labels, 2))
