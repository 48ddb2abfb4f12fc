"""The command line's own behaviour."""

import os
import pty
import subprocess
import sys
import termios

import pytest
from support.models import GOLDEN

import ckptflow
from ckptflow.formats import FORMATS
from ckptflow.stages.spellings import DTYPES

LLAMA = GOLDEN / "llama/hf"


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
        (["--to", "hf", "--dtype", "wide"], "unknown dtype 'wide'; Choose from: native, float32"),
        (["--to", "gguf", "--dtype", "q8_0,wide"], "unknown dtype 'wide'"),
        (["--to", "gguf", "--dtype", ","], "no dtype is named"),
        (["--to", "gguf", "--imatrix", "gone.gguf"], "gone.gguf: no such file"),
        (["--to", "gguf", "--card", "mit"], "--card mit: write it as KEY=VALUE"),
        (["--to", "llmc"], "Formats that can: gguf, hf, lit-llama, litgpt, meta"),
        (["--to", "hf", "--set", "heads"], "KEY=VALUE"),
        (["--to", "hf", "--set", "heads=8"], "its files say 4"),
        (["--to", "hf", "--max-shard-size", "big"], "not a size"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(cli, tmp_path, words, message):
    result = cli("convert", LLAMA, *words, "-o", "new/out")
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2 and message in line
    assert not list(tmp_path.iterdir())


def test_init_overwrites_nothing(cli, tmp_path):
    assert cli("init").exit_code == 0
    (tmp_path / "ckptflow.yaml").write_text("mine")
    assert cli("init").exit_code == 2
    assert (tmp_path / "ckptflow.yaml").read_text() == "mine"
