"""Weights that the sample's logits cannot vouch for: embeddings, experts, padding, and what text never reaches."""

from collections.abc import Iterator

import torch

from ckptflow.errors import some
from ckptflow.verification import shaping
from ckptflow.verification.closeness import first_difference
from ckptflow.verification.network import HEAD, Network
from ckptflow.verification.network.lazy import Key
from ckptflow.verification.storage import BUFFERS
from ckptflow.verification.weight import Weight
from ckptflow.verification.workers import Workers


def _parts(name: str, source: Weight, planned: Weight) -> Iterator[tuple[Key, Weight, Weight]]:
    if "experts." in name and len(source.shape) == 3 and source.shape == planned.shape:
        for index in range(source.shape[0]):
            yield Key(name, index), shaping.expert(source, index), shaping.expert(planned, index)
    else:
        yield Key(name), source, planned


def unreached_differences(
    source: Network, planned: Network, identical: set[Key], workers: Workers, scale: float
) -> Iterator[str]:
    """Compared value by value, unless the function check has done so. `scale` is the embedding's."""
    differing = []
    for name, weight in source.weights.items():
        is_expert = "experts." in name
        if not (is_expert or name in source.tables or name not in source.used):
            continue
        if name not in planned.weights:
            differing += [f"{name} (absent)"] if is_expert or name in source.tables else []
            continue
        for key, expected, found in _parts(name, weight, planned.weights[name]):
            factor = scale if name in source.tables else 1
            if (key not in identical or factor != 1) and (rows := first_difference(expected, found, workers, factor)):
                place = f"rows {rows.start} to {rows.stop - 1}" if key.expert is None else f"expert {key.expert}"
                differing.append(f"{name} ({place})")
    if differing:
        yield f"weights are not the source's: {some(differing)}"


def extra_differences(source: Network, planned: Network, workers: Workers, *, keeps_all: bool) -> Iterator[str]:
    """For tensors that transformers' model has no place for, such as a value head."""
    extras = {name: weight for name, weight in planned.extras.items() if not BUFFERS.fullmatch(name)}
    if unexpected := [name for name in extras if name not in source.extras]:
        yield f"tensors have no place in the model: {some(unexpected)}"
    kept = [name for name in extras if name in source.extras]
    if changed := [name for name in kept if first_difference(source.extras[name], extras[name], workers)]:
        yield f"weights are not the source's: {some(changed)}"
    lost = [name for name in source.extras if name not in extras and not BUFFERS.fullmatch(name)]
    lost += [name for name in source.weights if name not in planned.weights] if source.same_class(planned) else []
    if lost and keeps_all:
        yield f"tensors of the source are missing: {some(lost)}"


def _is_padding(head: Weight, vocab: int, workers: Workers) -> bool:
    """A zero row has the logit 0. The mean of the real rows can never take more than an even share."""
    real, padding = shaping.rows_between(head, 0, vocab), shaping.rows_between(head, vocab, head.shape[0])
    if not any(padding.values(rows).any() for rows in padding.blocks()):
        return True
    sums = workers.over_blocks(lambda rows: real.values(rows).double().sum(0), real)
    mean = torch.stack(list(sums)).sum(0) / vocab
    # Each real row was rounded too, which moves their mean by less than one step of a typical value.
    slack = (mean.abs() + real.values(next(real.blocks())).double().abs().mean()) * 2**-7
    return all(((padding.values(rows) - mean).abs() <= slack).all() for rows in padding.blocks())


def head_differences(source: Network, stored: Network, workers: Workers) -> Iterator[str]:
    """Logits are compared over the source's vocabulary only, so any further rows must be padding."""
    head, embedding = stored.weights[HEAD], stored.weights[stored.embedding]
    if stored.vocab > source.vocab and not _is_padding(head, source.vocab, workers):
        yield f"the head has rows beyond the source's {source.vocab} tokens that are neither zero nor the others' mean"
    if stored.is_tied and not source.is_tied and head is not embedding and not workers.are_identical(head, embedding):
        yield "tie_word_embeddings is set, so transformers 4 would ignore the stored head"
