"""The command line's own behaviour."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest
from support.folders import names_in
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


def test_several_dtypes_and_verify_measure_the_users_text_and_show_progress(cli, tmp_path):
    (tmp_path / "mine.txt").write_text("The ferry left at noon, and the gulls followed it out to sea. " * 3)
    several = ckptflow.convert(LLAMA, "gguf", "out", dtype=["float16", "q8_0"], text="mine.txt")
    assert [result.verification.drift.sample for result in several] == ["text", "text"]
    assert names_in("out") == ["float16", "q8_0"]
    alone = cli("verify", LLAMA, "out/q8_0", "--text", "mine.txt", "--json")
    assert json.loads(alone.stdout)["drift"]["kl"] == pytest.approx(several[1].verification.drift.kl, rel=0.01)
    assert "verified 100%" in alone.stderr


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
        (["--to", "hf", "--text", "gone.txt"], "gone.txt: no such file"),
        (["--to", "hf", "--text", LLAMA / "tokenizer.model"], "is not UTF-8 text"),
        (["--to", "hf", "--text", __file__, "--verify", "none"], "only at the verification level `full`"),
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
