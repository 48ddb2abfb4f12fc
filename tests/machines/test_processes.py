"""How a command ends when its surroundings fail it. Status 1 means only that a result differs."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile

import pytest
import torch
from click.testing import CliRunner
from support.folders import names_in
from support.models import GOLDEN, hf_logits, tiny_model

import ckptflow
from ckptflow.cli import main
from ckptflow.stages import convert
from ckptflow.system.caches import use_writable_cache

LLAMA = GOLDEN / "llama/hf"


def test_a_closed_pipe_does_not_stop_the_work(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = ["convert", LLAMA, "--to", "hf", "--dtype", "float16,float32", "--verify", "none", "-o", tmp_path]
    assert subprocess.run([sys.executable, "-m", "ckptflow", *words], stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert names_in(tmp_path) == ["float16", "float32"]


def test_a_model_in_more_torch_shards_than_descriptors_is_fully_verified(tmp_path):
    model, source = tiny_model(num_hidden_layers=21, hidden_size=12, intermediate_size=4, head_dim=2), tmp_path / "in"
    model.config.save_pretrained(source)
    places = {}
    for number, (name, tensor) in enumerate(model.state_dict().items(), 1):
        places[name] = f"pytorch_model-{number:05}-of-00192.bin"
        torch.save({name: tensor}, source / places[name])
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, usual[1]))
    try:
        result = ckptflow.convert(source, "hf", tmp_path / "out", max_shard_size=1, threads=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert result.verification.function and torch.equal(hf_logits(result.folder), hf_logits(source))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), 2, "error: out of memory; "),
        (lambda: bytearray(1 << 60), 2, "error: out of memory; "),
        (lambda: None + 1, 3, "error: ckptflow has a bug: TypeError: unsupported operand"),
        (interrupt, 130, "error: interrupted"),
    ],
    ids=["torch's memory", "Python's memory", "bug", "Ctrl-C"],
)
def test_a_failure_is_one_message_and_leaves_nothing(tmp_path, monkeypatch, fault, status, message):
    monkeypatch.setattr(convert, "verify", lambda *_, **__: fault())
    monkeypatch.delenv("CKPTFLOW_TRACEBACK", raising=False)
    result = CliRunner().invoke(main, ["convert", str(LLAMA), "--to", "hf", "-o", str(tmp_path / "new/out")])
    assert result.exit_code == status and result.stderr.splitlines()[-1].startswith(message)
    assert "Traceback" not in result.stderr and not names_in(tmp_path)


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    """Permissions do not bind root, so `os.access` tells of the read-only mount."""
    home, access = tmp_path / "home", os.access
    (home / ".cache/huggingface/hub").mkdir(parents=True)
    monkeypatch.setattr(os, "environ", {"HOME": str(home)})
    monkeypatch.setattr(
        os, "access", lambda at, how: access(at, how) and not (how & os.W_OK and at.is_relative_to(home))
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return home


def test_a_read_only_home_moves_the_caches_but_not_the_models(tmp_path, read_only_home):
    use_writable_cache(tmp_path / "work/cache")
    assert os.environ["XDG_CACHE_HOME"] == str(tmp_path / "work/cache")
    assert os.environ["HF_HOME"] == str(read_only_home / ".cache/huggingface")


@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_a_temporary_cache_is_reused_only_if_it_is_private(tmp_path, read_only_home, mode):
    (earlier := tmp_path / f"ckptflow-cache-{os.getuid()}").mkdir()
    earlier.chmod(mode)
    use_writable_cache()
    assert (os.environ["XDG_CACHE_HOME"] == str(earlier)) == (mode == 0o700)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_cancelled_job_or_a_closed_terminal_cleans_up(tmp_path, monkeypatch, number):
    monkeypatch.setattr(convert, "verify", lambda *_, **__: signal.raise_signal(number))
    usual = signal.signal(number, signal.SIG_DFL)
    result = CliRunner().invoke(main, ["convert", str(LLAMA), "--to", "hf", "-o", str(tmp_path / "out")])
    signal.signal(number, usual)
    assert result.exit_code == 130 and not names_in(tmp_path)
