"""A row for each tiny model that is taken to GGUF and back. Every module here adds its `ROWS`."""

from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

FLOAT32_NOISE = 1e-5
GGML_GELU = 1e-3  # the reference imitates ggml's float16 table, but float32 noise can tip a value into the next entry


class Tiny(NamedTuple):
    model_type: str
    settings: dict = {}  # for its config class, over the sizes of `support.models`
    error: float = FLOAT32_NOISE  # what llama.cpp's logits may be off by, as a share of the largest


def rows():
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {name: row for module in modules for name, row in module.ROWS.items()}
