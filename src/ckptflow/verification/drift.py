"""What rounding cost: the logits of the stored weights against the source's, on text."""

import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

from ckptflow.verification.closeness import position_errors
from ckptflow.verification.function import Trace
from ckptflow.verification.logits import logit_pairs
from ckptflow.verification.network import Network
from ckptflow.verification.record import Drift
from ckptflow.verification.sample import Sample

_RECORDED_TOKENS = 1 << 14


class _Tally:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._count = self._agreeing = self._predicted = 0
        self._divergence, self._error, self._surprise = 0.0, torch.zeros(()), torch.zeros(2, dtype=torch.float64)

    def add(self, tokens: list[int], pairs: Iterable[Tensor]) -> None:
        """`pairs` holds the source's logits and the result's at each of the tokens in turn."""
        following = torch.tensor(tokens[1:], dtype=torch.int64)
        self._count, self._predicted = self._count + len(tokens), self._predicted + len(following)
        self._tokens += tokens[: _RECORDED_TOKENS - len(self._tokens)]
        for logits in pairs:
            p, q = both = logits.double().log_softmax(-1)
            wanted, following = following[: len(p)], following[len(p) :]
            self._divergence += float((p.exp() * (p - q)).sum())
            self._agreeing += int(torch.eq(*logits.max(-1).indices).sum())
            self._error = self._error.maximum((logits[0] - logits[1]).abs().max())
            self._surprise -= both[:, torch.arange(len(wanted)), wanted].sum(1)

    def drift(self, sample: Literal["passage", "text", "random"], layer_errors: list[float]) -> Drift | None:
        if not self._count:
            return None
        has_text = self._predicted and sample != "random"
        source, stored = (self._surprise / self._predicted).exp().tolist() if has_text else (None, None)
        kl = self._divergence / self._count
        figures = (kl if math.isnan(kl) else max(kl, 0.0), self._agreeing / self._count, float(self._error))
        return Drift(*figures, layer_errors, sample, self._tokens, self._count, stored, source)


def sample_drift(
    source: Network, trace: Trace, stored: Network | None, scale: float, advance: Callable[[], None]
) -> Drift:
    """`stored` is None if it is known to give the source's logits. `advance` is called at each layer."""
    sample, tally, errors = trace.sample, _Tally(), list[float]()

    def between(hidden: Tensor) -> Tensor:
        errors.append(float(position_errors(trace.states[len(errors)], hidden / scale).max()))
        advance()
        return hidden

    final = stored.run(sample, between)[: sample.run] if stored else None
    tally.add(sample.tokens[: sample.run], logit_pairs(source, trace.final[: sample.run], stored or source, final))
    drift = tally.drift("passage" if sample.is_text else "random", errors or [0.0] * len(trace.states))
    assert drift
    return drift


def text_drift(
    source: Network, stored: Network | None, windows: Iterable[Sample], advance: Callable[[], None]
) -> Drift | None:
    """None if there are no windows. `advance` is called after each."""
    tally = _Tally()
    for window in windows:
        final = source.run(window)
        tally.add(window.tokens, logit_pairs(source, final, stored or source, stored.run(window) if stored else None))
        advance()
    return tally.drift("text", [])
