"""What the sample's logits cannot show about the embeddings and the head."""

from collections.abc import Iterator

import torch

from ckptflow.verification.passes import Side, row_blocks
from ckptflow.verification.weights import Weight


def table_differences(source: Side, planned: Side, scale: float) -> Iterator[str]:
    """The sample reads few rows of the embeddings, so they are compared whole."""
    settings = source.network.settings
    for attribute, count in (("EMBEDDING", settings.vocab), ("POSITIONS", settings.context)):
        if name := getattr(planned.network, attribute):
            theirs = source.weights[getattr(source.network, attribute)]
            for rows, block in row_blocks(planned.weights[name], count):
                if not torch.equal(block, theirs.values(rows).float() * scale):
                    yield f"{name} is not the source's in rows {rows.start} to {rows.stop - 1}"
                    break


def _are_equal(first: Weight, second: Weight) -> bool:
    blocks = ((first.values(rows).float(), second.values(rows).float()) for rows in first.blocks())
    return first is second or all(torch.equal(*pair) for pair in blocks)


def end_differences(source: Side, converted: Side) -> Iterator[str]:
    """Logits are compared over the source's vocabulary only, so any further rows must be padding."""
    network, weights = converted
    vocab, stated = source.network.settings.vocab, network.settings.vocab
    ends = {name: weights[name] for name in (network.EMBEDDING, network.HEAD) if name in weights}
    for name, weight in ends.items():
        if (rows := weight.shape[0]) < stated or (rows > stated and not network.hides_padding):
            yield f"{name} has {rows} rows, but the config's vocabulary has {stated}"
    if head := ends.get(network.HEAD):
        extra = (range(max(block.start, vocab), min(block.stop, stated)) for block in head.blocks())
        if any(head.values(block).any() for block in extra if block):
            yield f"{network.HEAD} has rows beyond the source's {vocab} tokens that are not zero"
    if network.is_tied and not source.network.is_tied and len(ends) == 2 and not _are_equal(*ends.values()):
        yield "tie_word_embeddings is set, so transformers 4 would ignore the stored head"
