"""What LitGPT is given of a tokenizer."""

from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, export_litgpt


def export(index: Index) -> Export:
    return export_litgpt(index.tokenizer)
