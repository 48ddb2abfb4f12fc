"""The command line of each rule's script, quoted for the shell."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from functools import cache

import msgspec

from ckptflow.sources import Address
from ckptflow.workflow.home import HOME, PACKAGE
from ckptflow.workflow.matrix import Model, Result
from ckptflow.workflow.paths import DIGESTS, STATE

CONDA_LINK = STATE / "code/ckptflow"


@cache
def script(stage: str, in_conda: bool) -> str:
    path = shlex.quote(f"{HOME}/scripts/{stage}.py")
    if not in_conda:
        return f"{shlex.quote(sys.executable)} {path}"
    # The conda environment has the dependencies only. It gets this very package, and nothing that lies beside it.
    link, package = shlex.quote(str(CONDA_LINK)), shlex.quote(str(PACKAGE))
    linking = f"[ {link} -ef {package} ] || {{ mkdir -p {CONDA_LINK.parent} && ln -sfn {package} {link}; }} || true"
    return f"{linking}; PYTHONPATH={CONDA_LINK.parent} python {path}"


def _options(**values: object) -> str:
    """Joined with `=`, since a value may begin with a hyphen."""
    return shlex.join(f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value)


def _json(value: Mapping[str, object]) -> str:
    return msgspec.json.encode(value, order="deterministic").decode() if value else ""


def _address(address: Address) -> str:
    if not address.secret_url:
        return shlex.quote(address.at(address.commit))
    # Snakemake logs and stores each command, so a URL's credentials go through the environment.
    variable = f"CKPTFLOW_URL_{msgspec.structs.replace(address, sha256=None).url_key[:16]}"
    os.environ[variable] = address.secret_url
    return f'"${variable}"'


def download(model: Model) -> str:
    others = {"tokenizer": model.tokenizer, "base": model.base}
    addresses = (f"--{name} {_address(address)}" for name, address in others.items() if address)
    return " ".join([_address(model.source), *addresses, _options(sha256=model.source.sha256, digests=DIGESTS)])


def load(model: Model) -> str:
    return shlex.join(f"--set={key}={value}" for key, value in msgspec.to_builtins(model.overrides).items())


def remap(result: Result) -> str:
    target = result.target
    return _options(
        to=target.format,
        dtype=target.dtype,
        max_shard_size=target.given_shard_size,
        imatrix=target.imatrix,
        name=target.name,
        card_json=_json(target.card),
    )


def verify(model: Model, level: str) -> str:
    return _options(level=level, text=level == "full" and model.text)


def publish(model: Model) -> str:
    return _options(run=model.run)


def upload(results: Iterable[Result], models: Mapping[str, Model]) -> str:
    results = list(results)
    cards = {result.model: card for result in results if (card := models[result.model].card)}
    keys = shlex.join([*(result.key for result in results), *([] if results[0].private else ["--public"])])
    return f"{keys} {_options(cards_json=_json(cards))}".rstrip()
