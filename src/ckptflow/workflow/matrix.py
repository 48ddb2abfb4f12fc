"""What a config asks for."""

from typing import Any, NamedTuple

from ckptflow.records.settings import Level, Overrides, Target
from ckptflow.sources import Address


class Model(NamedTuple):
    name: str  # with its size, and its checkpoint's name
    source: Address
    tokenizer: Address | None
    base: Address | None
    overrides: Overrides
    text: str | None  # the absolute path of the text on which drift is measured
    card: dict[str, Any]
    run: str | None  # the training run that it is a checkpoint of


class Result(NamedTuple):
    model: str
    target: Target
    repo: str | None
    private: bool

    @property
    def key(self) -> str:
        """Its path under results/."""
        return f"{self.model}/{self.target.format}/{self.target.dtype}"


class Matrix(NamedTuple):
    """Sorted by name, so that the order of a config changes nothing."""

    models: dict[str, Model]
    results: dict[str, Result]
    repos: dict[str, list[Result]]
    runs: dict[str, str]  # each training run's glob
    level: Level
