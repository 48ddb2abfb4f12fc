"""The outcome of a verification. Its figures depend on the CPU, so it is kept outside the result folder."""

from typing import Literal

import msgspec

from ckptflow.records.settings import Level


class Function(msgspec.Struct, frozen=True):
    """The source's logits against those of the planned tensors before rounding."""

    max_error: float  # null in JSON when not finite, as are the figures below
    tolerance: float
    layer_errors: list[float]  # relative error of the hidden state: after the embedding, then after each layer
    eps: float | None = None  # the eps that a power-of-two fold amounts to, when it is not the source's
    eps_error: float | None = None  # the logit error which that leaves


class Storage(msgspec.Struct, frozen=True):
    tensors: int
    values: int
    differing: dict[str, int]  # tensor -> values that are not the planned ones
    rounded_first_to: str | None = None  # the 16-bit dtype through which another tool quantised


class Drift(msgspec.Struct, frozen=True):
    """What rounding cost: the stored weights against the source."""

    kl: float  # mean over positions of KL(source ‖ stored), in nats
    top1: float  # share of positions with the same best token
    max_error: float
    layer_errors: list[float]
    sample: Literal["passage", "text", "random"] = "random"  # built in, the user's, or no text at all
    tokens: list[int] = []  # the ids that it was measured on; of a long text, only the first
    count: int = 0  # how many there were in all
    perplexity: float | None = None
    source_perplexity: float | None = None
    adapter_kl: float | None = None  # KL(source ‖ its base alone) on the built-in passage: all that an adapter changes


class Record(msgspec.Struct, frozen=True):
    passed: bool
    level: Level
    verdict: str  # one line, which says what was and was not checked
    failures: list[str] = []
    notes: list[str] = []
    tokens: list[int] = []
    positions: list[int] = []
    function: Function | None = None
    storage: Storage | None = None
    drift: Drift | None = None


def failure(level: Level, *failures: str) -> Record:
    return Record(False, level, f"FAILED: {'; '.join(failures)}", list(failures))


def _quality_lost(drift: Drift) -> str:
    lost = f"Quality lost to rounding: KL {drift.kl:.2g}, top-1 {drift.top1:.0%}"
    if drift.max_error == 0 and drift.sample != "text":
        return "No quality is lost to rounding"
    if drift.adapter_kl:
        lost += f" ({drift.kl / drift.adapter_kl:.2%} of the adapter's own effect, KL {drift.adapter_kl:.2g})"
    if drift.sample == "random":
        return f"{lost} on random tokens; with no tokenizer, this predicts nothing about text"
    if drift.sample == "text" and drift.perplexity:
        lost += f", perplexity {drift.perplexity:.4g} against the source's {drift.source_perplexity:.4g},"
    return f"{lost} on {drift.count:,} tokens of {'your text' if drift.sample == 'text' else 'a built-in passage'}"


def _stored(storage: Storage) -> str:
    detour = f" after a first rounding to {storage.rounded_first_to}" if storage.rounded_first_to else ""
    return f"{storage.values:,} values stored as planned{detour}"


def storage_verdict(storage: Storage, scope: str) -> str:
    return f"passed the storage check only: {_stored(storage)}; {scope}"


def full_verdict(function: Function, storage: Storage, drift: Drift) -> str:
    """Two statements: that the conversion is right, and what its rounding costs."""
    return (
        f"passed: logits within {function.max_error:.2g} of the source's (tolerance {function.tolerance:.2g}) and "
        f"{_stored(storage)}, so it is converted rightly. {_quality_lost(drift)}."
    )
