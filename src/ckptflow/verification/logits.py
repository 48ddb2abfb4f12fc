"""Two models' logits, a few positions at a time: with a large vocabulary, all of them would outweigh a layer."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ckptflow.verification.network import Network

_SCORES_AT_ONCE = 1 << 22  # the head is read again for each group of positions
_LOGITS_AT_ONCE = 1 << 18


def logit_pairs(source: Network, final: Tensor, other: Network, other_final: Tensor | None) -> Iterator[Tensor]:
    """Each is [2, positions, the tokens that both have], from the heads' inputs.

    `other_final` is None if the other head is known to give the source's scores.
    """
    vocab = min(source.vocab, other.vocab)
    most = max(_SCORES_AT_ONCE, 2 * final.shape[1] ** 2)  # two such groups are no larger than an attention block
    for group in torch.arange(len(final)).tensor_split(-(-len(final) * vocab // most)):
        scores = source.scores(final[group])
        other_scores = scores if other_final is None else other.scores(other_final[group])
        for top in range(0, len(group), step := max(1, _LOGITS_AT_ONCE // vocab)):
            rows = slice(top, top + step)
            yield torch.stack([source.logits(scores[rows])[:, :vocab], other.logits(other_scores[rows])[:, :vocab]])
        del scores, other_scores


def largest_logit_and_error(pairs: Iterable[Tensor]) -> list[float]:
    extremes = [torch.stack([expected.abs().max(), (found - expected).abs().max()]) for expected, found in pairs]
    return torch.stack(extremes).amax(0).tolist()
