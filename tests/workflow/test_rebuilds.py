"""Only what changed is rebuilt."""

import json
import os
import shutil

import pytest
from support.models import GOLDEN, edit_json, folder_bytes
from support.project import Project, copy_of_checkout, flip_bit

LLAMA = {"source": "llama", "to": "lit-llama"}
ONE_BUILD = {"remap": 1, "save": 1, "verify": 1}
WHOLE_CHAIN = {"download": 1, "load": 1, **ONE_BUILD}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.with_llama()
    return project.configure(m=LLAMA)


def test_a_growing_matrix_builds_only_what_is_new(project):
    for size in ("7", "1.10"):
        shutil.copy(GOLDEN / "llmc/gpt2_fp32.bin", project.folder / f"gpt-{size}.bin")
    assert project.jobs() == WHOLE_CHAIN
    first = project.stats()
    assert "Nothing to be done" in project.run()
    assert project.stats() == first

    llama = LLAMA | {"to": {"lit-llama": ["native", "bf16"], "hf": "native"}}
    gpt = {"source": "gpt-{size}.bin", "sizes": ["7"], "to": "hf"}
    assert project.configure(m=llama).jobs() == {"remap": 2, "save": 2, "verify": 2}
    assert project.configure(m=llama, gpt=gpt).jobs() == WHOLE_CHAIN
    assert project.configure(m=llama, gpt=gpt | {"sizes": ["7", "1.10"]}).jobs() == WHOLE_CHAIN
    del first["report.html"]
    assert first.items() <= project.stats().items()

    whole = project.stats()
    (project.folder / "my.yaml").write_bytes(
        b"\xef\xbb\xbfverify: None\r\nmodels:\r\n"
        b"  gpt: {to: [HF], sizes: [1.10, 7], source: './gpt-{size}.bin', upload: 'me/gpt-{size}'}\r\n"
        b"  m:\r\n    to: {hf: , Lit-LLaMA: [torch.bfloat16, native]}\r\n    source: llama/\r\n"
    )
    assert "Nothing to be done" in project.run("--cores", "1", "convert_all")
    assert project.stats() == whole
    assert len(project.weights_on_disk("lit-llama.pth")) == 2


def test_content_decides_and_times_do_not(project):
    source = shutil.copy(GOLDEN / "llmc/gpt2_fp32.bin", project.folder / "gpt.bin")
    project.configure(m=LLAMA, gpt={"source": "gpt.bin", "to": "hf"}).run()
    before = project.stats()
    for path in (source, *(project.folder / "llama").iterdir()):
        os.utime(path)
    assert not project.jobs()
    assert project.stats() == before

    flip_bit(source, 2000)
    os.utime(source, (1, 1))
    assert project.jobs() == WHOLE_CHAIN
    assert [name for name, stat in project.stats("*.*").items() if before[name] == stat] == [
        name for name in before if name.startswith("m/")
    ]

    edit_json(project.folder / "llama/config.json", rms_norm_eps=1e-6)
    assert project.jobs() == WHOLE_CHAIN
    assert json.loads((project.results / "m/lit-llama/native/manifest.json").read_text())["model"]["eps"] == 1e-6
    edit_json(project.folder / "llama/tokenizer_config.json", model_max_length=77)
    assert project.jobs() == WHOLE_CHAIN
    assert "77" in (project.results / "m/lit-llama/native/tokenizer_config.json").read_text()


def test_unchanged_weights_are_not_opened_again(project, tmp_path):
    project.run()
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.addaudithook(lambda event, details: event == 'open' and print('opened', details[0]))"
    )
    project.env["PYTHONPATH"] += f":{tmp_path}"
    opened = [line for line in project.run().splitlines() if line.startswith("opened")]
    assert any(line.endswith("my.yaml") for line in opened)
    assert not [line for line in opened if line.endswith((".bin", ".pth"))]


def test_code_rebuilds_what_it_shapes(project, tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    project = Project(project.folder, checkout)
    project.run()
    for inert in ("README.md", "src/ckptflow/cli/display.py"):
        with (checkout / inert).open("a") as file:
            file.write("# changed\n")
    assert not project.jobs()
    with (checkout / "src/ckptflow/plan/ops.py").open("a") as file:
        file.write("# changed\n")
    assert project.jobs() == WHOLE_CHAIN


def test_raising_the_level_verifies_what_is_there(project):
    project.run()
    weights = project.stats("*.pth")
    assert project.configure("full", m=LLAMA).jobs() == {"verify": 1}
    assert project.stats("*.pth") == weights
    assert json.loads((project.results / "m/lit-llama/native/manifest.json").read_text())["verification"] == "full"
    report = (project.results / "report.html").read_text()
    assert "passed: logits within" in report and "data:image/svg+xml" in report
    assert "http" not in report, "the page must need nothing else"


def test_damaged_results_are_restored(project):
    project.configure(m=LLAMA | {"to": ["lit-llama", "hf", "meta"], "dtypes": ["native", "float32"]}).run()
    whole, folder = folder_bytes(project.results, without=["report.html"]), project.results / "m"
    (folder / "lit-llama/native/tokenizer.model").unlink()
    os.truncate(folder / "lit-llama/float32/lit-llama.pth", 1000)
    flip_bit(folder / "hf/native/model.safetensors", -1)
    (folder / "hf/float32/manifest.json").write_text("{")
    shutil.rmtree(folder / "meta/native")
    os.utime(folder / "meta/float32/params.json")
    claim = folder / "meta/float32/manifest.json"
    claim.write_text(claim.read_text().replace('"none"', '"full"'))
    assert "rule save" in project.run("--dry-run")
    assert project.jobs() == {"remap": 5, "save": 5, "verify": 6}
    assert folder_bytes(project.results, without=["report.html"]) == whole


def test_a_dry_run_or_lost_metadata_misleads_nobody(project):
    project.run()
    assert "rule save" in project.configure(m=LLAMA | {"overrides": {"heads": 4}}).run("--dry-run")
    project.run("--dag")
    assert not project.configure(m=LLAMA).jobs()
    shutil.rmtree(project.folder / ".snakemake")
    edit_json(project.folder / "llama/config.json", rms_norm_eps=1e-6)
    assert project.jobs() == WHOLE_CHAIN


def test_a_project_that_has_moved_keeps_its_results(project, tmp_path):
    project.run()
    moved = Project(project.folder.rename(tmp_path / "it's {a} $new plàce"))
    weights = moved.stats("*.pth")
    assert moved.configure(m=LLAMA | {"dtypes": ["native", "float32"]}).jobs() == ONE_BUILD
    assert weights.items() < moved.stats("*.pth").items()


def test_a_forced_rebuild_reads_the_source_where_it_now_is(project):
    project.run()
    before = folder_bytes(project.results / "m")
    (project.folder / "llama").rename(project.folder / "v1")
    assert not project.configure(m=LLAMA | {"source": "v1"}).jobs()
    assert project.jobs("--forcerun", "save", "--cores", "2", "convert_all") == {"save": 1, "verify": 1}
    assert folder_bytes(project.results / "m") == before
