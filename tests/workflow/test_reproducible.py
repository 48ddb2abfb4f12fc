"""The same source and config give the same bytes, and a Hub source stays at its commit."""

import json
import shutil
import subprocess
import sys

import torch
from support.fake_hub import FakeHub, Repo
from support.models import GOLDEN, edit_json, folder_bytes, save_tiny
from support.project import Project

import ckptflow


def test_bytes_depend_on_neither_place_time_nor_threads(tmp_path):
    project = Project(tmp_path / "one", env={"TZ": "Pacific/Kiritimati", "PYTHONHASHSEED": "1"})
    source = save_tiny(project.folder / "model", dtype=torch.bfloat16, vocab_size=2301, intermediate_size=12000)
    targets = {"hf": "float16", "litgpt": "native", "meta": "float32", "gguf": "q8_0"}
    card = {"tags": ["it's {a}", "$b"], "license": "mit"}
    output = project.configure(m={"source": "model", "to": targets, "card": card}).run("--cores", "1", brief=True)
    assert len(output.splitlines()) <= 30 and output.count("results/m/") == 4, output
    elsewhere = shutil.copytree(source, tmp_path / "two", copy_function=shutil.copyfile)
    for format, dtype in targets.items():
        made = ckptflow.convert(
            elsewhere, format, tmp_path / format, dtype=dtype, name="m", card=card, verify="none", threads=8
        )
        assert folder_bytes(made.folder) == folder_bytes(project.results / "m" / format / dtype)
        assert str(tmp_path) not in (made.folder / "manifest.json").read_text()


def test_a_revision_is_pinned_until_it_is_updated(tmp_path):
    source = shutil.copytree(GOLDEN / "llama/hf", tmp_path / "source")
    model = {"source": "hf://org/llama", "to": "hf"}

    def built_from(dtype):
        return json.loads((project.results / f"m/hf/{dtype}/manifest.json").read_text())["source"]["commit"]

    with FakeHub() as hub:
        project = Project(tmp_path / "project", env=hub.env | {"HF_HOME": str(tmp_path / "cache")})
        repo = hub.repos["org/llama"] = Repo()
        first = repo.commit(folder_bytes(source) | {"unneeded.onnx": b"x"})
        assert first in project.configure(m=model).run("--dry-run")
        assert not (project.folder / "ckptflow.lock").exists()
        project.run()
        assert first in (project.folder / "ckptflow.lock").read_text()
        assert not list((tmp_path / "cache").rglob("unneeded.onnx"))

        edit_json(source / "config.json", rms_norm_eps=1e-6)
        second, _ = repo.commit(folder_bytes(source)), hub.requests.clear()
        output = project.configure(m=model | {"dtypes": ["native", "float32"]}).run()
        assert first in output and "ckptflow update" in output
        assert not hub.requests, "nothing is downloaded again, so this works offline"
        assert built_from("float32") == first

        shutil.rmtree(tmp_path / "cache")
        jobs = project.configure(m=model | {"dtypes": ["native", "float32", "bfloat16"]}).jobs()
        assert (jobs["download"], jobs["save"], built_from("bfloat16")) == (1, 1, first)

        update = [sys.executable, "-m", "ckptflow", "update"]
        assert second in subprocess.check_output(update, cwd=project.folder, env=project.env, text=True)
        project.configure(m=model).run()
        assert built_from("native") == second


def test_a_password_in_a_url_reaches_no_file(tmp_path):
    with FakeHub() as hub:
        project = Project(tmp_path, env=hub.env | {"HF_HOME": str(tmp_path / "cache")})
        hub.repos["org/gpt"] = Repo()
        hub.repos["org/gpt"].commit({"gpt.bin": (GOLDEN / "llmc/gpt2_bf16.bin").read_bytes()})
        url = f"{hub.url}/org/gpt/resolve/main"
        models = {name: {"source": f"{url}/{name}.bin?key=s3cret", "to": "hf"} for name in ("gpt", "absent")}
        output = project.configure(**models).run("--printshellcmds", succeeds=False)
    assert (project.results / "gpt/hf/native/model.safetensors").exists()
    assert "s3cret" not in output
    assert [name for name, data in folder_bytes(tmp_path).items() if b"s3cret" in data] == ["my.yaml"]
