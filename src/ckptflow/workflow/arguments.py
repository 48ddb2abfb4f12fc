"""The command line of each rule's script, quoted for the shell."""

import os
import shlex
import sys

import msgspec

from ckptflow.sources import Address
from ckptflow.workflow.home import HOME, PACKAGE
from ckptflow.workflow.matrix import Model, Result
from ckptflow.workflow.places import DIGESTS, STATE


def script_runner(*, in_conda: bool) -> str:
    """The start of a command, up to the script's name."""
    scripts = shlex.quote(f"{HOME}/scripts/")
    if not in_conda:
        return f"{shlex.quote(sys.executable)} {scripts}"
    # The conda environment has the dependencies only. It gets this very package, and nothing that lies beside it.
    link = STATE / "code/ckptflow"
    if link.resolve() != PACKAGE.resolve():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(PACKAGE)
    return f"PYTHONPATH={link.parent} python {scripts}"


def _address(address: Address) -> str:
    if not address.secret_url:
        return shlex.quote(address.at(address.commit))
    # Snakemake logs and stores each command, so a URL's credentials go through the environment.
    variable = f"CKPTFLOW_URL_{msgspec.structs.replace(address, sha256=None).url_key[:16]}"
    os.environ[variable] = address.secret_url
    return f'"${variable}"'


def download(model: Model) -> str:
    sha256 = f" --sha256 {model.source.sha256}" if model.source.sha256 else ""
    tokenizer = f" --tokenizer {_address(model.tokenizer)}" if model.tokenizer else ""
    return f"{_address(model.source)}{sha256}{tokenizer} --digests {DIGESTS}"


def load(model: Model) -> str:
    return shlex.join(f"--set={key}={value}" for key, value in msgspec.to_builtins(model.overrides).items())


def remap(result: Result) -> str:
    target = result.target
    return f"--to {target.format} --dtype {target.dtype} --max-shard-size {target.max_shard_size}"


def upload(results: list[Result]) -> str:
    return shlex.join([*(result.key for result in results), *([] if results[0].private else ["--public"])])
