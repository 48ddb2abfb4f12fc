"""One module per format: how to recognise it, its config in and out, and its layout table."""

from ckptflow.formats import gguf, hf, lit_llama, litgpt, llmc, meta, mlx
from ckptflow.formats.base import Format

# Where a folder holds several, the first wins: LitGPT's own converter writes into the `hf` folder that it reads,
# and an `mlx` folder has the files of an `hf` one.
_IN_ORDER = (
    litgpt.FORMAT,
    mlx.FORMAT,
    hf.HF,
    hf.GPTJ,
    hf.CODEGEN,
    meta.FORMAT,
    lit_llama.FORMAT,
    llmc.FORMAT,
    gguf.FORMAT,
)
FORMATS: dict[str, Format] = {found.name: found for found in _IN_ORDER}
