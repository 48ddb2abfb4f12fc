"""Whatever goes wrong, the previous result stays whole and the next run does the right thing."""

import os
import shutil
import signal
import time
from contextlib import suppress

import pytest
from support.models import GOLDEN, edit_json, folder_bytes, save_tiny
from support.project import Project, flip_bit

LLAMA = {"source": "llama", "to": "lit-llama", "dtypes": "float32"}
RESULT = "m/lit-llama/float32"
MOMENTS = 12

# Each makes one script fail in its own way, for the model of that name.
FAULTS = """
import resource, shutil, sys
script, arguments = sys.orig_argv[1].rpartition("/")[2], " ".join(sys.orig_argv)
if script == "save.py" and "/fills/" in arguments:
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2)
if script == "save.py" and "/no-room/" in arguments:
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=4096)
if script == "save.py" and "/wrong/" in arguments:
    from ckptflow.engine.output import OutputFile
    write = OutputFile.write
    OutputFile.write = lambda self, data: write(self, bytes(len(data)) if len(data) == 32 * 256 * 4 else data)
"""
KILL_AROUND_THE_SWAP = """
import os, signal, sys
if sys.orig_argv[1].endswith("publish.py"):
    from ckptflow.stages import publish
    def exchange(staged, folder, exchange=publish.exchange):
        %s
        os.killpg(0, signal.SIGKILL)
    publish.exchange = exchange
"""


@pytest.fixture
def built(tmp_path):
    """A project with one result, whose source has since changed."""
    project = Project(tmp_path / "project")
    source = project.with_llama()
    project.configure(m=LLAMA).run()
    edit_json(source / "config.json", rms_norm_eps=1e-6)
    return project


def wait_for(pattern, project, process):
    while not any(project.folder.glob(pattern)) and process.poll() is None:
        time.sleep(0.002)


@pytest.mark.slow
def test_a_kill_at_any_moment_loses_nothing(tmp_path):
    project = Project(tmp_path).configure(m={"source": "llama", "to": "hf", "dtypes": "bfloat16"})
    weights = save_tiny(tmp_path / "llama", tokenizer=False, intermediate_size=40_000) / "model.safetensors"
    folder, versions = project.results / "m/hf/bfloat16", []
    for _ in range(2):
        flip_bit(weights, -1)
        started = time.monotonic()
        project.run()
        duration = time.monotonic() - started
        versions.append(folder_bytes(folder))
    assert versions[0] != versions[1]

    for moment in range(MOMENTS):
        flip_bit(weights, -1)
        shutil.rmtree(tmp_path / "logs")
        process = project.start()
        # A third are spread over the whole run; the others aim at the moments of writing and of publishing.
        third, turn = divmod(moment, MOMENTS // 3)
        if third:
            wait_for(".ckptflow/staging/m/hf/*" if third == 1 else "logs/m/hf/*/publish.log", project, process)
        time.sleep(duration * (turn / 60 if third else (turn + 2) / 6))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        assert folder_bytes(folder) in versions, f"moment {moment}"
        project.run()
        assert folder_bytes(folder) == versions[moment % 2], f"moment {moment}"
        assert len(project.weights_on_disk("model.safetensors")) == 2  # the source and the result


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("exchange(staged, folder)", id="just after", marks=pytest.mark.slow),
        pytest.param("folder.rename(f'{staged}{publish.ASIDE}')", id="between two renames", marks=pytest.mark.slow),
        pytest.param("pass", id="just before"),
    ],
)
def test_a_kill_during_the_swap_is_finished_by_the_next_run(built, step):
    before = folder_bytes(built.results / RESULT)
    built.with_site_code(KILL_AROUND_THE_SWAP % step).run(succeeds=False)
    assert (folder_bytes(built.results / RESULT) == before) == (step == "pass")
    assert built.with_site_code("").jobs() == {"publish": 1}
    assert "1e-6" in (built.results / RESULT / "manifest.json").read_text()
    assert built.weights_on_disk("lit-llama.pth") == [f"results/{RESULT}/lit-llama.pth"]


def test_ctrl_c_a_second_run_and_a_build_that_is_given_up_disturb_nothing(built):
    before = folder_bytes(built.results / RESULT)
    first = built.configure("full", m=LLAMA).start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(f".ckptflow/staging/{RESULT}", built, first)
    os.killpg(first.pid, signal.SIGSTOP)
    assert "another run is working here" in built.run(succeeds=False)
    os.killpg(first.pid, signal.SIGINT)
    os.killpg(first.pid, signal.SIGCONT)
    first.communicate()
    assert first.returncode != 0

    shutil.copytree(built.results / RESULT, built.folder / ".ckptflow/staging" / RESULT, dirs_exist_ok=True)
    shutil.copy(GOLDEN / "llama/hf/config.json", built.folder / "llama")
    assert built.configure(m=LLAMA).jobs() == {"tidy": 1}
    assert folder_bytes(built.results / RESULT) == before
    assert built.weights_on_disk("lit-llama.pth") == [f"results/{RESULT}/lit-llama.pth"]


def test_a_failed_rebuild_keeps_the_previous_result_and_is_tried_again(tmp_path):
    project, names = Project(tmp_path / "project"), ("fills", "no-room", "wrong", "noted")
    source = project.with_llama()
    project.configure(**dict.fromkeys(names, LLAMA)).run()
    (project.results / "noted/lit-llama/float32/notes.txt").write_text("mine")
    before = folder_bytes(project.results, without=["report.html"])

    edit_json(source / "config.json", rms_norm_eps=1e-6)
    output = project.configure("tensors", **dict.fromkeys(names, LLAMA)).with_site_code(FAULTS).run(succeeds=False)
    fills, no_room, noted, wrong = output.partition("4 failed:\n")[2].splitlines()[:4]
    assert "the disk is full" in fills and "bytes needed, 4,096 free" in no_room
    assert "have changed since (notes.txt)" in noted and "wrong/lit-llama/float32: verify:" in wrong
    assert folder_bytes(project.results, without=["report.html"]) == before
    assert len(project.weights_on_disk("lit-llama.pth")) == len(names)
    assert "rule save" in project.run("--dry-run", "results/wrong/lit-llama/float32/manifest.json")


def test_bad_models_do_not_stop_good_ones(tmp_path):
    project = Project(tmp_path / "Doe, Jane hf_abcdefghijklmnopqrstuvwxyz012345")
    edit_json(project.with_llama("theta") / "config.json", rope_theta=5e5)
    os.truncate(project.with_llama("cut") / "pytorch_model-00002-of-00002.bin", 30_000)
    project.with_llama()
    others = shutil.copytree(GOLDEN / "llama/hf", project.results / "other/hf/native")
    sources = {"theta": "theta", "cut": "cut", "gone": "<b>gone", "back": f"results/{RESULT}"}
    bad = {name: LLAMA | {"source": source} for name, source in sources.items()}
    bad["back"] |= {"overrides": {"heads": 4}}
    project.configure(m=LLAMA, other={"source": "results/other/hf/native", "to": "hf"}, **bad)
    output = project.run(succeeds=False, brief=True)
    assert len(output.splitlines()) <= 12, output
    back, cut, gone, other, theta = output.partition("5 failed:\n")[2].splitlines()
    assert "run again to convert the new one" in back and "is a result that this run rebuilds" in other
    assert "truncated" in cut and "<b>gone: no such file" in gone
    assert theta.startswith("  theta/lit-llama/float32: remap:") and "rope_theta" in theta
    assert sorted(path.name for path in project.results.iterdir()) == ["m", "other", "report.html"]
    assert folder_bytes(others) == folder_bytes(GOLDEN / "llama/hf")
    report = project.report()
    assert "&lt;b&gt;gone: no such file" in report and "lit-llama/float32" in report
    assert not [private for private in (tmp_path.name, "Jane", "Doe", "hf_abc", "<b>gone:") if private in report]

    assert project.configure(m=LLAMA, back=bad["back"]).jobs()["save"] == 1
    assert "failed" not in project.report()


def test_someone_elses_report_is_kept(tmp_path):
    project = Project(tmp_path).configure(m=LLAMA)
    project.results.mkdir()
    (project.results / "report.html").write_text("mine")
    assert "report.html: ckptflow did not write it" in project.run(succeeds=False)
    assert project.report() == "mine"
