"""The manual's examples work as written. Those that use examples/ are offline, and are run."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.models import ROOT
from support.project import Project

from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides
from ckptflow.workflow.config import read_matrix

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, containing):
    found = (
        pytest.param(text, id=f"{page.stem}-{n}")
        for page in PAGES
        for n, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    )
    return [block for block in found if containing in block.values[0]]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("examples", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return tmp_path


@pytest.mark.parametrize("commands", blocks("sh", "examples/"))
def test_commands(checkout, commands):
    subprocess.run(["bash", "-e", "-c", commands], check=True)


@pytest.mark.parametrize("code", blocks("python", "examples/"))
def test_python(checkout, code):
    exec(code, {})


@pytest.mark.parametrize("text", blocks("yaml", "models:"))
def test_configs(checkout, text):
    (checkout / "mine.yaml").write_text(text)
    config = yaml.safe_load(text)
    matrix = read_matrix(config, [checkout / "mine.yaml"])
    assert matrix.results or matrix.runs
    if offline := {name: model for name, model in config["models"].items() if "examples/" in model["source"]}:
        assert Project(checkout).configure(config["verify"], **offline).jobs()["verify"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        text = (page.parent / (target or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert not anchor or anchor in (re.sub(r"[^\w -]", "", found.lower()).replace(" ", "-") for found in headings)


def test_the_table_of_routes_is_current():
    generator = runpy.run_path(ROOT / "docs/generate.py")
    for page in generator["PAGES"]:
        assert generator["routes"]() in page.read_text(), "run `make docs`"


@pytest.mark.parametrize(("page", "record"), [("manifest", Manifest), ("configuration", Overrides)])
def test_every_field_is_documented(page, record):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert not [field for field in record.__struct_fields__ if f"| `{field}" not in text]
