"""Whatever goes wrong, the previous result stays whole and the next run does the right thing."""

import os
import resource
import shutil
import signal
import time
from contextlib import suppress

import pytest
from support.models import GOLDEN, edit_json, folder_bytes, save_tiny
from support.project import Project, copy_of_checkout, flip_bit

LLAMA = {"source": "llama", "to": "lit-llama", "dtypes": "float32"}
RESULT = "m/lit-llama/float32"
MOMENTS = 20


@pytest.fixture
def built(tmp_path):
    """A project with one result, whose source has since changed."""
    project = Project(tmp_path / "project")
    source = project.with_llama()
    project.configure(m=LLAMA).run()
    edit_json(source / "config.json", rms_norm_eps=1e-6)
    return project


def wait_for(path, process):
    while not path.exists() and process.poll() is None:
        time.sleep(0.002)


@pytest.mark.parametrize("moments", [range(0, MOMENTS, 2), range(1, MOMENTS, 2)], ids=["even", "odd"])
def test_a_kill_at_any_moment_loses_nothing(tmp_path, moments):
    project = Project(tmp_path).configure(m={"source": "llama", "to": "hf", "dtypes": "bfloat16"})
    weights = save_tiny(tmp_path / "llama", tokenizer=False, intermediate_size=40_000) / "model.safetensors"
    folder, state, versions = project.results / "m/hf/bfloat16", tmp_path / ".ckptflow", []
    for _ in range(2):
        flip_bit(weights, -1)
        started = time.monotonic()
        project.run()
        duration = time.monotonic() - started
        versions.append(folder_bytes(folder))
    assert versions[0] != versions[1]

    for turn, moment in enumerate(moments):
        flip_bit(weights, -1)
        process = project.start()
        # Half are spread over the whole run; the others aim at the moments of writing and of publishing.
        if moment < MOMENTS // 2:
            time.sleep(duration * (moment + 1) / (MOMENTS // 2 + 1))
        else:
            wait_for(state / "staging/m/hf/bfloat16", process)
            if moment >= MOMENTS * 3 // 4:
                wait_for(state / "builds/m/hf/bfloat16/saved.json", process)
            time.sleep(duration * (moment % 5) / 50)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        assert folder_bytes(folder) in versions, f"moment {moment}"
        project.run()
        assert folder_bytes(folder) == versions[turn % 2], f"moment {moment}"
        assert len(project.weights_on_disk("model.safetensors")) == 2  # the source and the result


def test_ctrl_c_and_a_second_run_disturb_nothing(built):
    before = folder_bytes(built.results / RESULT)
    first = built.configure("full", m=LLAMA).start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(built.folder / ".ckptflow/staging" / RESULT, first)
    os.killpg(first.pid, signal.SIGSTOP)
    assert "another run is working here" in built.run(succeeds=False)
    os.killpg(first.pid, signal.SIGINT)
    os.killpg(first.pid, signal.SIGCONT)
    first.communicate()
    assert first.returncode != 0
    assert folder_bytes(built.results / RESULT) == before
    built.configure(m=LLAMA).run()
    assert folder_bytes(built.results / RESULT) != before


def test_a_failed_verification_is_never_taken_for_success(built, tmp_path):
    before = folder_bytes(built.results / RESULT)
    faulty = Project(built.folder, copy_of_checkout(tmp_path / "checkout")).configure("tensors", m=LLAMA)
    run = faulty.checkout / "src/ckptflow/engine/run.py"
    run.write_text(run.read_text().replace("writer.write(data)", "writer.write(bytes(len(data)))"))
    for _ in range(2):
        assert f"{RESULT}: verify:" in faulty.run(succeeds=False)
        assert folder_bytes(built.results / RESULT) == before
        assert built.weights_on_disk("lit-llama.pth") == [f"results/{RESULT}/lit-llama.pth"]


def test_a_full_disk_keeps_the_previous_result(built, tmp_path):
    before = folder_bytes(built.results / RESULT)
    output = built.run(succeeds=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2))
    assert "the disk is full" in output

    (tmp_path / "sitecustomize.py").write_text(
        "import shutil\nreal = shutil.disk_usage\nshutil.disk_usage = lambda path: real(path)._replace(free=4096)"
    )
    built.env["PYTHONPATH"] += f":{tmp_path}"
    assert "bytes needed, 4,096 free" in built.run(succeeds=False)
    assert folder_bytes(built.results / RESULT) == before
    assert built.weights_on_disk("lit-llama.pth") == [f"results/{RESULT}/lit-llama.pth"]


def test_bad_models_do_not_stop_good_ones(tmp_path):
    project = Project(tmp_path)
    edit_json(project.with_llama("theta") / "config.json", rope_theta=5e5)
    os.truncate(project.with_llama("cut") / "pytorch_model-00002-of-00002.bin", 30_000)
    project.with_llama()
    output = project.configure(
        m=LLAMA, theta=LLAMA | {"source": "theta"}, cut=LLAMA | {"source": "cut"}, gone=LLAMA | {"source": "<b>gone"}
    ).run(succeeds=False)
    summary = output[output.index("3 failed:") :]
    for line in (
        "cut: unavailable:",
        "truncated",
        "theta/lit-llama/float32: remap:",
        "rope_theta",
        "<b>gone: no such file",
    ):
        assert line in summary
    assert sorted(path.name for path in project.results.iterdir()) == ["m", "report.html"]
    report = (project.results / "report.html").read_text()
    assert "&lt;b&gt;gone" in report and "<b>gone:" not in report and RESULT in report

    assert not project.configure(m=LLAMA).jobs()
    assert "3 failed" not in (project.results / "report.html").read_text()


def test_what_is_not_ours_is_never_replaced(built):
    (notes := built.results / RESULT / "notes.txt").write_text("mine")
    theirs = shutil.copytree(GOLDEN / "llama/hf", built.results / "other/hf/native")
    built.configure(m=LLAMA, other={"source": "results/other/hf/native", "to": "hf"})
    output = built.run(succeeds=False)
    assert "have changed since (notes.txt)" in output and "is a result that this run rebuilds" in output
    assert notes.read_text() == "mine"
    assert folder_bytes(theirs) == folder_bytes(GOLDEN / "llama/hf")


def test_someone_elses_report_is_kept(tmp_path):
    project = Project(tmp_path).configure(m=LLAMA)
    project.results.mkdir()
    (project.results / "report.html").write_text("mine")
    assert "report.html: ckptflow did not write it" in project.run(succeeds=False)
    assert (project.results / "report.html").read_text() == "mine"


def test_a_model_made_from_a_result_is_never_left_stale(built):
    back = {"source": f"results/{RESULT}", "to": "hf", "overrides": {"heads": 4}}
    assert "run again to convert the new one" in built.configure(m=LLAMA, back=back).run(succeeds=False)
    assert built.jobs()["save"] == 1
    assert (built.results / "back/hf/native/model.safetensors").exists()
