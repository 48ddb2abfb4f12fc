"""A row for each tiny model that is taken to GGUF and back. Every module here adds its `ROWS`."""

from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

FLOAT32_NOISE = 1e-5
GGML_GELU = 1e-3  # the reference imitates ggml's float16 table, but float32 noise can tip a value into the next entry
GGML_L2_NORM = 1e-4  # linear attention: ggml puts a floor under a vector's length where transformers adds to its square

WIDE_HEADS = {"head_dim": 24}  # so that Q is not square
YARN = {"rope_type": "yarn", "rope_theta": 3e4, "factor": 4.0, "original_max_position_embeddings": 50}


class Tiny(NamedTuple):
    model_type: str
    settings: dict = {}  # for its config class, over the sizes of `support.models`
    error: float = FLOAT32_NOISE  # what llama.cpp's logits may be off by, as a share of the largest


def rows():
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {name: row for module in modules for name, row in module.ROWS.items()}


def one_row_for_each_graph():
    """A comma marks a variation on another row. Gemma 4 with experts runs other code than without."""
    return {name: row for name, row in rows().items() if ", " not in name or name == "gemma4, experts"}
