"""What transformers is given of a tokenizer."""

from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, export_hf


def export(index: Index) -> Export:
    return export_hf(index.tokenizer)
