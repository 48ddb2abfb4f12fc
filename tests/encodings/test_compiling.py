"""What a first run says and compiles, and where it keeps it."""

import os
import subprocess
import sys

_KERNELS = """
from ckptflow.encodings.compiler import kernel
from helpers import amount

@kernel
def plus(x):
    return x + amount()

print(plus(1))
"""
_HELPERS = "from numba import njit\n\n@njit\ndef amount():\n    return {}\n"


def python(*arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"} | variables
    done = subprocess.run([sys.executable, "-B", *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def program(folder, amount):
    (folder / "helpers.py").write_text(_HELPERS.format(amount))
    (folder / "kernels.py").write_text(_KERNELS)
    return folder / "kernels.py"


def test_a_first_run_says_what_it_waits_for_and_compiles_only_what_it_needs(wide, tmp_path):
    command = ["-m", "ckptflow", "convert", wide / "source", "--to", "gguf", "--dtype", "q8_0", "--verify", "none"]
    runs = [python(*command, "-o", tmp_path / out, NUMBA_CACHE_DIR=str(tmp_path / "cache")) for out in "ab"]
    assert [run.stderr.count("compiling") for run in runs] == [1, 0]
    assert {path.name.partition(".")[0] for path in tmp_path.rglob("*.nbi")} == {"casts", "small_blocks"}


def test_a_changed_helper_in_another_file_is_not_taken_from_the_cache(tmp_path):
    assert [python(program(tmp_path, amount)).stdout for amount in (1, 2)] == ["2\n", "3\n"]


def test_kernels_run_where_no_folder_can_hold_a_cache(tmp_path):
    (blocked := tmp_path / "__pycache__").touch()  # a file in the folder's place stops root too
    done = python(program(tmp_path, 1), HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert done.stdout == "2\n" and "NUMBA_CACHE_DIR" in done.stderr
