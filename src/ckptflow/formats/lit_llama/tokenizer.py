"""What lit-llama is given of a tokenizer."""

from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, export_lit_llama


def export(index: Index) -> Export:
    return export_lit_llama(index.tokenizer)
