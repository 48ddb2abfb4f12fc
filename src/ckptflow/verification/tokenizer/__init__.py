"""Checks that a converted model's tokenizer, chat templates, stops and sampling defaults are the source's.

Both sides are read again here, by the libraries that their programs use, so that nothing rests on the converter's
readers. From `ckptflow.tokenizer` come only the names of files and the tables of what programs hard-code.
"""

from ckptflow.verification.tokenizer.comparison import compare_copies, compare_tokenizers
from ckptflow.verification.tokenizer.long_text import encode_text

__all__ = ["compare_copies", "compare_tokenizers", "encode_text"]
