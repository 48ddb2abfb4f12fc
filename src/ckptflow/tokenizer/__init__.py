"""Tokenizers, chat templates and stop ids, read from any source. Each format decides what it is given of them.

Importing this package loads no heavy library, and nothing in it runs code from a checkpoint.
"""

from ckptflow.tokenizer.description import (
    FILES,
    GENERATION,
    MODEL_OWN,
    VOCABULARIES,
    Export,
    TokenIds,
    Tokenizer,
    is_tokenizer_file,
)
from ckptflow.tokenizer.reading import describe, describe_verbatim

__all__ = [
    "FILES",
    "GENERATION",
    "MODEL_OWN",
    "VOCABULARIES",
    "Export",
    "TokenIds",
    "Tokenizer",
    "describe",
    "describe_verbatim",
    "is_tokenizer_file",
]
