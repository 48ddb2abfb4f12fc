"""What Meta's code is given of a tokenizer."""

from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, export_meta


def export(index: Index) -> Export:
    return export_meta(index.tokenizer)
