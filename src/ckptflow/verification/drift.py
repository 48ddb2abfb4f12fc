"""What rounding cost: the logits of the stored weights against the source's, on text."""

import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

from ckptflow.verification.closeness import position_errors
from ckptflow.verification.function import Trace, groups_of_rows
from ckptflow.verification.network import Network
from ckptflow.verification.record import Drift
from ckptflow.verification.sample import Sample

_RECORDED_TOKENS = 1 << 14
_SCORES_AT_ONCE = 1 << 24


class _Tally:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._count = self._agreeing = self._predicted = 0
        self._divergence, self._error, self._surprise = 0.0, torch.zeros(()), torch.zeros(2, dtype=torch.float64)

    def add(self, tokens: list[int], top: int, source: Tensor, stored: Tensor) -> None:
        """The logits at some positions of `tokens`, from `top` on."""
        vocab = min(source.shape[1], stored.shape[1])
        logits = torch.stack([source[:, :vocab], stored[:, :vocab]])
        p, q = both = logits.double().log_softmax(-1)
        following = torch.tensor(tokens[top + 1 : top + 1 + len(p)], dtype=torch.int64)
        self._divergence += float((p.exp() * (p - q)).sum())
        self._agreeing += int(torch.eq(*logits.max(-1).indices).sum())
        self._error = self._error.maximum((logits[0] - logits[1]).abs().max())
        self._surprise -= both[:, torch.arange(len(following)), following].sum(1)
        self._count, self._predicted = self._count + len(p), self._predicted + len(following)
        self._tokens += tokens[top : top + min(len(p), _RECORDED_TOKENS - len(self._tokens))]

    def drift(self, sample: Literal["passage", "text", "random"], layer_errors: list[float]) -> Drift | None:
        if not self._count:
            return None
        has_text = self._predicted and sample != "random"
        source, stored = (self._surprise / self._predicted).exp().tolist() if has_text else (None, None)
        kl = self._divergence / self._count
        figures = (kl if math.isnan(kl) else max(kl, 0.0), self._agreeing / self._count, float(self._error))
        return Drift(*figures, layer_errors, sample, self._tokens, self._count, stored, source)


def sample_drift(trace: Trace, stored: Network | None, scale: float, advance: Callable[[], None]) -> Drift:
    """`stored` is None if it is known to give the source's logits. `advance` is called at each layer."""
    sample, tally, errors = trace.sample, _Tally(), list[float]()

    def between(hidden: Tensor) -> Tensor:
        errors.append(float(position_errors(trace.states[len(errors)], hidden / scale).max()))
        advance()
        return hidden

    scores = stored.scores(stored.run(sample, between)[: sample.run]) if stored else trace.logits
    for rows in groups_of_rows(trace.logits):
        logits = stored.logits(scores[rows]) if stored else scores[rows]
        tally.add(sample.tokens[: sample.run], rows.start, trace.logits[rows], logits)
    drift = tally.drift("passage" if sample.is_text else "random", errors or [0.0] * len(trace.states))
    assert drift
    return drift


def text_drift(
    source: Network, stored: Network | None, windows: Iterable[Sample], advance: Callable[[], None]
) -> Drift | None:
    """None if there are no windows. `advance` is called after each."""
    tally, networks = _Tally(), [source, stored] if stored else [source]
    step = max(1, _SCORES_AT_ONCE // source.vocab)
    for window in windows:
        states = [network.run(window, lambda hidden: hidden) for network in networks]
        for top in range(0, window.run, step):
            scores = [network.scores(state[top : top + step]) for network, state in zip(networks, states, strict=True)]
            for rows in groups_of_rows(scores[0]):
                logits = [network.logits(each[rows]) for network, each in zip(networks, scores, strict=True)]
                tally.add(window.tokens, top + rows.start, logits[0], logits[-1])
            del scores
        advance()
    return tally.drift("text", [])
