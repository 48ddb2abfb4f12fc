"""What Snakemake's users expect of any workflow."""

import re

import yaml
from support.models import ROOT, folder_bytes
from support.project import Project

MODEL = {"source": "llama", "to": ["hf", "lit-llama"]}
MANIFEST = "results/m/hf/native/manifest.json"


def test_one_result_by_its_path_then_looking_forcing_and_deleting(tmp_path):
    project = Project(tmp_path).configure(m=MODEL)
    project.with_llama()
    project.run("--cores", "2", MANIFEST)
    assert "not present when the DAG was created" not in project.output
    assert [path.name for path in (project.results / "m").iterdir()] == ["hf"]
    project.run()

    summary = [line.split("\t") for line in project.run("--summary").splitlines() if "\t" in line][1:]
    assert MANIFEST in [row[0] for row in summary]
    assert {(row[-2], row[-1]) for row in summary} == {("ok", "no update")}

    before = project.stats() | project.stats(under=".ckptflow")
    project.configure(m=MODEL | {"overrides": {"heads": 4}})
    project.run("--unlock")
    assert re.search(rf"{MANIFEST}\t.*update pending", project.run("--summary"))
    assert "rule save" in project.run("--dry-run")
    assert "Would delete results/m/hf/native/model.safetensors" in project.run("--delete-all-output", "--dry-run")
    assert project.stats() | project.stats(under=".ckptflow") == before

    weights = project.stats("*.safetensors")
    assert project.configure(m=MODEL).jobs("--forcerun", "verify", "--cores", "2", MANIFEST) == {
        "verify": 1,
        "publish": 1,
    }
    assert project.stats("*.safetensors") == weights

    (project.results / "m/hf/native/notes.txt").write_text("mine")
    project.run("--delete-all-output")
    assert folder_bytes(project.results) == {"m/hf/native/notes.txt": b"mine"}
    assert not (project.results / "m/lit-llama").exists()


def test_another_workflow_can_use_ours_as_a_module(tmp_path):
    project = Project(tmp_path, checkout=tmp_path, env={"PYTHONPATH": str(ROOT / "src")})
    project.with_llama()
    config = {"samples": ["x"], "ckptflow": {"models": {"m": {"source": "llama", "to": "hf"}}, "verify": "none"}}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
    documented = re.search(r"```snakemake\n(.*?)```", (ROOT / "docs/workflow.md").read_text(), re.S)[1]
    (tmp_path / "Snakefile").write_text(documented)
    project.run("--cores", "2", "sizes.txt", "m.tar")
    assert "results/m/hf/native" in (tmp_path / "sizes.txt").read_text()
    assert b"model.safetensors" in (tmp_path / "m.tar").read_bytes()
    project.run("--delete-all-output", "m.tar")
    assert not project.weights_on_disk("model.safetensors")
