"""The Slurm profile on a real, private, one-node Slurm."""

import os
import shutil
import subprocess
import time

import pytest
from support.models import ROOT, edit_json, folder_bytes
from support.programs import require
from support.project import Project

SUBMIT = ("--profile", ROOT / "profiles/slurm", "--slurm-init-seconds-before-status-checks", "1", "convert_all")
MATRIX = {"source": "llama-*", "to": "lit-llama", "dtypes": "bfloat16"}


@pytest.fixture
def cluster():
    """The environment of a shell on the cluster."""
    for program in ("slurmctld", "slurmd", "sbatch", "munged"):
        require(program)
    command = [ROOT / "tests/support/with-slurm.sh", "sh", "-c", 'echo "$SLURM_CONF"; echo "$PATH"; cat']
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"WITH_SLURM_CPUS": "4"}, **pipes) as slurm:
        env = {name: slurm.stdout.readline().strip() for name in ("SLURM_CONF", "PATH")}
        assert env["SLURM_CONF"], "Slurm did not start"
        yield env


@pytest.mark.slow
def test_a_matrix_survives_scancel_and_gives_the_local_bytes(tmp_path, cluster):
    local, remote = Project(tmp_path / "local"), Project(tmp_path / "remote", env=cluster)
    for project in (local, remote):
        project.with_llama("llama-a")
        edit_json(project.with_llama("llama-b") / "config.json", rms_norm_eps=1e-6)
        project.configure("tensors", m=MATRIX)

    def queue(states):
        command = ["squeue", "--noheader", f"--states={states}", "--format=%i %m"]
        return [line.split() for line in subprocess.check_output(command, env=remote.env, text=True).splitlines()]

    run = remote.start(*SUBMIT, brief=True)
    while not list(remote.folder.glob("logs/*/*/*/verify.*.log")) and run.poll() is None:
        time.sleep(0.05)
    subprocess.run(["scancel", queue("running")[0][0]], env=remote.env, check=True)
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0 and output.count("results/m-llama-") == 2 and len(output.splitlines()) <= 30, output

    jobs = queue("all")
    assert len(jobs) == 3, "one trip through the queue for each result, and one retry"
    first_attempt, *_, retry = sorted(int(memory.rstrip("M")) for _, memory in jobs)
    assert first_attempt > 1024, "the model's size was known when the job was submitted"
    assert retry == 2 * first_attempt

    local.run()
    assert folder_bytes(remote.results, ["report.html"]) == folder_bytes(local.results, ["report.html"])
    assert "Nothing to be done" in remote.run(*SUBMIT)
    assert len(queue("all")) == len(jobs)

    remote.with_llama("llama-c")
    shutil.rmtree(remote.folder / "llama-a")
    before = remote.stats("*.pth")
    remote.run(*SUBMIT)
    assert len(queue("all")) == len(jobs) + 1 and before.items() < remote.stats("*.pth").items()
