"""Where the workflow's own files are, and how to start Snakemake on them."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

PACKAGE = Path(__file__).parents[1]
_PACKAGED = PACKAGE / "workflow/files"
HOME = _PACKAGED if _PACKAGED.exists() else PACKAGE.parents[1]  # in a wheel, or in a checkout
LOCK_FILE = Path("ckptflow.lock")
BRIEF = "CKPTFLOW_BRIEF"  # if this variable is set, Snakemake's own account of a run goes to its log alone


def run(config: Path, arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with Snakemake."""
    os.execve(sys.executable, snakemake_command(config, arguments), {BRIEF: "1", **os.environ, **_cache_variables()})


def _cache_variables() -> dict[str, str]:
    """Snakemake cannot start without writing to the user's cache, which is read-only in many containers."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 - may have no home
    existing = next(path for path in (cache / "snakemake", cache, *cache.absolute().parents) if os.path.lexists(path))
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return {}
    variables = {"XDG_CACHE_HOME": str(Path(".snakemake/cache").absolute())}
    if "HF_HOME" not in os.environ and os.access(cache / "huggingface", os.R_OK):
        variables["HF_HOME"] = str(cache / "huggingface")  # its token and its models would be lost in the move
    return variables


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
