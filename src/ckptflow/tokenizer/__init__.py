"""Tokenizers, chat templates and stop ids: read from any source, written for any target.

Importing this package loads no heavy library, and nothing in it runs code or templates from a checkpoint.
"""

from ckptflow.tokenizer.description import FILES, GENERATION, VOCABULARIES, TokenIds, Tokenizer, is_tokenizer_file
from ckptflow.tokenizer.exports import Export, export_gguf, export_hf, export_lit_llama, export_litgpt, export_meta
from ckptflow.tokenizer.reading import describe, describe_verbatim

__all__ = [
    "FILES",
    "GENERATION",
    "VOCABULARIES",
    "Export",
    "TokenIds",
    "Tokenizer",
    "describe",
    "describe_verbatim",
    "export_gguf",
    "export_hf",
    "export_lit_llama",
    "export_litgpt",
    "export_meta",
    "is_tokenizer_file",
]
