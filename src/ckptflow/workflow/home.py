"""Where the workflow's own files are, and how to start Snakemake on them."""

import sys
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_PACKAGED = PACKAGE / "workflow/files"
HOME = _PACKAGED if _PACKAGED.exists() else PACKAGE.parents[1]  # in a wheel, or in a checkout
LOCK_FILE = Path("ckptflow.lock")
BRIEF = "CKPTFLOW_BRIEF"  # `ckptflow run` sets this variable, and Snakemake's own output then goes to its log alone


def snakemake_command(config: Path, arguments: Sequence[str]) -> list[str]:
    words = [word for argument in arguments for word in _split_profile(argument)]
    for n, word in enumerate(words[1:], 1):
        packaged = HOME / "profiles" / Path(word).name
        if words[n - 1] == "--profile" and not Path(word).exists() and packaged.is_dir():
            words[n] = str(packaged)
    # --configfile takes any number of words, so another option must end it before a target can follow.
    start = [sys.executable, "-m", "snakemake", "--configfile", str(config.absolute())]
    return [*start, "--snakefile", str(HOME / "Snakefile"), *words]


def _split_profile(argument: str) -> list[str]:
    return argument.split("=", 1) if argument.startswith("--profile=") else [argument]
