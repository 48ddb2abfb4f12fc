"""What llama.cpp is given of a tokenizer."""

from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, export_gguf


def export(index: Index) -> Export:
    return export_gguf(index.tokenizer, index.model.vocab, index.overrides.pre_tokenizer)
