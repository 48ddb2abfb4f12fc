"""Lets the results of one source share its forward pass, through a file.

Results that differ only in dtype have the same planned tensors and config, so they share the function check too.
Each still gets its own storage check, settings check and drift.
"""

from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import msgspec
import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from xxhash import xxh3_128_hexdigest

from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.verification.function import Trace
from ckptflow.verification.hf_config import STORAGE_KEYS
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.record import Function
from ckptflow.verification.sample import PASSAGE, Sample
from ckptflow.version import __version__


class Proof(NamedTuple):
    """A function check that passed."""

    function: Function
    trace: Trace


class _Header(msgspec.Struct):
    source: str
    sample: Sample
    proved: dict[str, Function]  # by the digest of the planned tensors and the result's config


def _digest(*parts: object) -> str:
    return xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))


def _source_digest(index: Index) -> str:
    statuses = [path.stat() for path in index.source.checkpoint.paths]
    files = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    versions = (__version__, str(torch.__version__), transformers.__version__)
    return _digest(versions, PASSAGE, files, index.overrides, index.model.stored)


class Cache:
    def __init__(self, path: Path, index: Index, plan: Plan, reading: Reading) -> None:
        config = {key: value for key, value in reading.config.items() if key not in STORAGE_KEYS}
        divisors = {key: each.tolist() for key, each in reading.rope_divisors.items()}
        views = {tensor.name: tensor.view for tensor in plan.tensors}
        self._path, self._source, self._proved = path, _source_digest(index), dict[str, Function]()
        self._result = _digest(plan.target.format, plan.residual_scale, plan.rounds_eps, views, config, divisors)

    def load(self) -> Proof | None:
        try:
            with safe_open(self._path, "pt") as file:
                header = msgspec.json.decode((file.metadata() or {}).get("header", ""), type=_Header)
                self._proved = header.proved if header.source == self._source else {}
                if function := self._proved.get(self._result):
                    states, final = map(file.get_tensor, ("states", "final"))
                    return Proof(function, Trace(header.sample, list(states), final))
        except (FileNotFoundError, SafetensorError, msgspec.DecodeError):
            pass  # it will be made again
        return None

    def save(self, proof: Proof) -> None:
        if len({state.shape for state in proof.trace.states}) > 1:
            return
        header = _Header(self._source, proof.trace.sample, self._proved | {self._result: proof.function})
        tensors = {"states": torch.stack(proof.trace.states), "final": proof.trace.final.contiguous()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=self._path.parent, prefix=f".{self._path.name}.", delete=False) as file:
            try:
                save_file(tensors, file.name, {"header": msgspec.json.encode(header).decode()})
                Path(file.name).replace(self._path)
            finally:
                Path(file.name).unlink(missing_ok=True)
