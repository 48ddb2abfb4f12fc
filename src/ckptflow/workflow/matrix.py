"""What a config asks for."""

from typing import NamedTuple

from ckptflow.records.settings import Level, Overrides, Target
from ckptflow.sources import Address


class Model(NamedTuple):
    name: str  # with its size
    source: Address
    tokenizer: Address | None
    overrides: Overrides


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
    level: Level
