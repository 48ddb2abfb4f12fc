"""The command line's own behaviour."""

import os
import pty
import shutil
import subprocess
import sys
import termios

import pytest
from click.testing import CliRunner
from support.models import GOLDEN, folder_bytes
from support.project import flip_bit

import ckptflow
from ckptflow.cli import main
from ckptflow.formats import FORMATS
from ckptflow.stages import publish
from ckptflow.stages.options import DTYPES

LLAMA = GOLDEN / "llama/hf"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_help_names_every_choice_and_loads_nothing_heavy(cli):
    assert all(word in cli("convert", "--help").output for word in (*FORMATS, *DTYPES, "Examples"))
    assert ckptflow.__version__ in cli("--version").output
    check = "import sys, ckptflow.cli; sys.exit(bool({'numpy', 'msgspec'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_convert_ends_with_the_verdict_and_code_that_loads_the_result(cli):
    import transformers

    result = cli("convert", LLAMA, "--to", "HF", "--dtype", "fp32", "-o", "it's here")
    *_, verdict, code = result.stdout.splitlines()
    assert result.exit_code == 0 and verdict.startswith("passed")
    assert "wrote 312 kB of 312 kB" in result.stderr and "\r" not in result.stderr
    exec(code, scope := {"transformers": transformers})
    assert scope["model"].config.hidden_size == 32


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [
        sys.executable,
        "-m",
        "ckptflow",
        "convert",
        LLAMA,
        "--to",
        "hf",
        "--verify",
        "none",
        "-o",
        tmp_path / "o",
    ]
    subprocess.run(command, stderr=theirs, check=True)
    assert b"156k/156k [00:00<00:00" in os.read(ours, 10_000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--to", "guf"], "did you mean 'gguf'"),
        (["--to", "hf", "--dtype", "int3"], "unknown dtype 'int3'"),
        (["--to", "llmc"], "Formats that can: gguf, hf, lit-llama, litgpt, meta"),
        (["--to", "hf", "--set", "heads"], "KEY=VALUE"),
        (["--to", "hf", "--set", "heads=8"], "its files say 4"),
        (["--to", "hf", "--max-shard-size", "big"], "not a size"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(cli, tmp_path, words, message):
    result = cli("convert", LLAMA, *words, "-o", "out")
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2 and message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_an_empty_folder_or_our_own_result_is_replaced(cli, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    theirs = shutil.copytree(LLAMA, tmp_path / "theirs")
    (tmp_path / "out").mkdir()

    def convert(source, format, output):
        return cli("convert", source, "--to", format, "--verify", "none", "-o", output)

    assert convert(LLAMA, "gguf", "out").exit_code == convert(LLAMA, "hf", "out").exit_code == 0
    assert not (tmp_path / "out/model.gguf").exists()
    assert "did not write" in convert(LLAMA, "hf", "theirs").stderr
    assert "holds the source" in convert("out", "hf", "out").stderr
    assert "working folder" in convert(LLAMA, "hf", ".").stderr
    with publish.staging_beside(tmp_path / "out"):
        assert "another conversion" in convert(LLAMA, "hf", "out").stderr
    assert folder_bytes(theirs) == folder_bytes(LLAMA)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "theirs"]


def test_a_swap_that_was_cut_short_gives_the_previous_result_back(tmp_path):
    for name in ("staged", "staged.previous"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    publish.discard(tmp_path / "staged", tmp_path / "result")
    assert folder_bytes(tmp_path) == {"result/file": b"staged.previous"}


def test_everything_is_flushed_before_it_is_published(tmp_path, monkeypatch):
    flushed, fsync = set(), os.fsync

    def record(descriptor):
        fsync(descriptor)
        if not (tmp_path / "out").exists():
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record)
    folder = ckptflow.convert(LLAMA, "hf", tmp_path / "out", verify="none").folder
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= flushed


def test_init_overwrites_nothing(cli, tmp_path):
    assert cli("init").exit_code == 0
    (tmp_path / "ckptflow.yaml").write_text("mine")
    assert cli("init").exit_code == 2
    assert (tmp_path / "ckptflow.yaml").read_text() == "mine"


def test_a_result_that_was_trained_further_is_kept(cli, tmp_path):
    (tmp_path / "out").mkdir(mode=0o700)
    words = ("convert", LLAMA, "--to", "hf", "--verify", "none", "-o", "out")
    assert cli(*words).exit_code == 0
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700
    flip_bit(tmp_path / "out/model.safetensors", -1)
    assert "changed since (model.safetensors)" in cli(*words).stderr
