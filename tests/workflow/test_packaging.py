"""The workflow as a whole: its examples, its scripts and its environment."""

import re
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.models import GOLDEN, ROOT, folder_bytes

import ckptflow


@pytest.mark.slow
def test_the_examples_run_in_any_directory(tmp_path):
    def snakemake(*arguments):
        command = [sys.executable, "-m", "snakemake", "--directory", tmp_path, "--config", "verify=none", *arguments]
        return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    snakemake("--cores", "8", "convert_all")
    assert len(list(tmp_path.glob("results/*/*/*/manifest.json"))) == 6
    assert set(re.findall(r'label = "(\w+)', snakemake("--dag"))) >= {"download", "load", "remap", "save", "verify"}
    snakemake("--report", tmp_path / "run.html")
    assert "Conversions" in (tmp_path / "run.html").read_text()


def test_each_stage_runs_alone(tmp_path):
    for script, *arguments in (
        ("download", GOLDEN / "llama/hf", "-o", "source.json"),
        ("load", "source.json", "-o", "index.json"),
        ("remap", "index.json", "--to", "gguf", "--dtype", "q8_0", "-o", "plan.json"),
        ("save", "index.json", "plan.json", "-o", "out"),
        ("verify", "index.json", "plan.json", "--folder", "out", "--level", "none"),
    ):
        subprocess.run([sys.executable, ROOT / f"scripts/{script}.py", *arguments], cwd=tmp_path, check=True)
    whole = ckptflow.convert(GOLDEN / "llama/hf", "gguf", tmp_path / "whole", dtype="q8_0", verify="none")
    assert folder_bytes(tmp_path / "out") == folder_bytes(whole.folder)


def test_ranges_pins_and_the_conda_environment_agree():
    lines = [line for line in (ROOT / "envs/constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = {canonicalize_name(line.partition("==")[0]): line for line in lines}
    needed = set()
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        pin = pins[canonicalize_name(requirement.name)]
        assert pin.partition("==")[2] in requirement.specifier
        needed |= set() if requirement.name.startswith("snakemake") else {pin}
    assert set(yaml.safe_load((ROOT / "envs/ckptflow.yaml").read_text())["dependencies"][-1]["pip"]) == needed
