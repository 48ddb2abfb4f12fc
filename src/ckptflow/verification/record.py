"""The outcome of a verification. Its figures depend on the CPU, so it is kept outside the result folder."""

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


class Drift(msgspec.Struct, frozen=True):
    """What rounding cost: the stored weights against the source."""

    kl: float  # mean over positions of KL(source ‖ stored), in nats
    top1: float  # share of positions with the same best token
    max_error: float
    layer_errors: list[float]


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


def failed(failures: list[str]) -> str:
    """The verdict for these failures; empty if there are none."""
    return f"FAILED: {'; '.join(failures)}" if failures else ""
