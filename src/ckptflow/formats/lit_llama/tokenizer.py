"""What lit-llama is given of a tokenizer: as for Meta's code, but it reads only SentencePiece."""

from ckptflow.formats.meta.tokenizer import export_model
from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export


def export(index: Index) -> Export:
    return export_model(index, "lit-llama", reads_tiktoken=False)
