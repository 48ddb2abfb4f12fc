"""mlx-lm loads its tokenizer through transformers, so it is given what transformers is given."""

import json

from ckptflow.errors import RefusalError
from ckptflow.formats.hf import tokenizer as hf
from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export

_QWEN3_5 = ("qwen3_5_text", "qwen3_5_moe_text")


def _gets_another_class(index: Index) -> bool:
    """For mlx-lm's names of Qwen3.5, transformers takes Qwen's class whatever the files say."""
    model = index.model
    had_own_class = model.format != "mlx" and json.loads(model.hf_config).get("model_type") in (None, _QWEN3_5[0])
    return had_own_class and model.architecture in _QWEN3_5 and not index.tokenizer.verbatim


def export(index: Index) -> Export:
    vocabulary = hf.contents_of(index).vocabulary if _gets_another_class(index) else None
    if vocabulary and vocabulary.rule not in ("qwen2", "qwen35"):
        raise RefusalError(
            f"{index.source.checkpoint.place}: mlx cannot hold this tokenizer: mlx-lm splits text by Qwen's rule for "
            "every Qwen3.5 model, and this tokenizer has another. The formats hf and gguf keep it"
        )
    return hf.export(index)
