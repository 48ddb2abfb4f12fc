"""`upload_all` against a loopback Hub, with the real client."""

import pytest
from safetensors.torch import load_file
from support.fake_hub import FakeHub
from support.models import GOLDEN, folder_bytes, hf_logits
from support.project import Project

UPLOAD = ("--cores", "8", "upload_all")
TOKEN = "hf_notARealToken"


@pytest.fixture
def hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture
def project(tmp_path, hub):
    project = Project(tmp_path / "project", env=hub.env | {"HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": TOKEN})
    project.with_llama()
    return project


def test_upload_fails_cleanly_then_completes_once(project, hub):
    model = {"source": "llama", "to": "hf", "upload": "tester/llama-{format}"}
    project.configure("tensors", m=model).run()
    assert not hub.requests, "convert_all never uploads"

    hub.fail_next("commit", 400)
    assert "tester/llama-hf: upload:" in project.run(*UPLOAD, succeeds=False)
    repo = hub.repos["tester/llama-hf"]
    assert repo.private and not repo.files

    assert project.jobs(*UPLOAD) == {"upload": 1}
    assert repo.files == folder_bytes(project.results / "m/hf/native") | {"README.md": repo.files["README.md"]}
    assert not project.jobs(*UPLOAD)
    assert len(repo.commits) == 1
    assert project.configure("tensors", m=model | {"card": {"tags": ["pirate"]}}).jobs(*UPLOAD) == {"upload": 1}
    assert b"pirate" in repo.files["README.md"]
    assert not [name for name, data in (folder_bytes(project.folder) | repo.files).items() if TOKEN.encode() in data]

    expected = load_file(GOLDEN / "llama/expected.safetensors")
    for name, data in repo.files.items():
        (project.folder / name).write_bytes(data)
    assert (hf_logits(project.folder, expected["tokens"].long()) - expected["logits"]).abs().max() < 1e-4


@pytest.mark.slow
def test_gguf_dtypes_share_a_repo(project, hub):
    model = {"source": "llama", "to": "gguf", "upload": "tester/llama-gguf", "private": False}
    project.configure("tensors", m=model | {"dtypes": ["q8_0", "q4_0"]}).run(*UPLOAD)
    project.configure("tensors", m=model | {"dtypes": "float16"}).run(*UPLOAD)
    repo = hub.repos["tester/llama-gguf"]
    assert sorted(name for name in repo.files if name.endswith(".gguf")) == [
        f"m-{label}.gguf" for label in ("F16", "Q4_0", "Q8_0")
    ]
    assert len(repo.commits) == 2 and not repo.private


@pytest.mark.parametrize(("level", "token", "message"), [("none", TOKEN, "only verified"), ("full", "", "token")])
def test_what_would_stop_the_upload_stops_the_run_at_once(project, level, token, message):
    project.env["HF_TOKEN"] = token
    project.configure(level, m={"source": "llama", "to": "hf", "upload": "tester/m"})
    output = project.run(*UPLOAD, succeeds=False)
    assert message in output[output.index("error: ") :]
    assert not project.results.exists()
