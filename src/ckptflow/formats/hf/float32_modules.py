"""The tensors that transformers keeps in float32 when it loads a model in 16 bits, such as a router's bias.

Each model class lists them. The lists are read from transformers' source as text, since importing it takes seconds.
"""

import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from ckptflow.bindings.keys import Config

_LIST = re.compile(r"^    _keep_in_fp32_modules(_strict)? = \[(.*?)\]", re.MULTILINE | re.DOTALL)


def _model_sources(config: Config) -> Iterator[Path]:
    """Of the model and of its towers."""
    package = find_spec("transformers")
    folder = str(config.get("model_type")).replace("-", "_").removesuffix("_text")
    if package and package.origin and folder.isidentifier():
        yield from (Path(package.origin).parent / "models" / folder).glob("modeling_*.py")
    for tower in config.values():
        if isinstance(tower, dict) and "model_type" in tower:
            yield from _model_sources(tower)


def kept_in_float32(config: Config, dtype: str) -> Callable[[str], bool]:
    """The strict lists hold for both 16-bit dtypes, and the others for float16 alone."""
    parts = {
        part
        for path in (_model_sources(config) if dtype in ("float16", "bfloat16") else ())
        for is_strict, listed in _LIST.findall(path.read_text(encoding="utf-8"))
        if is_strict or dtype == "float16"
        for part in re.findall(r'"([\w.]+)"', listed)
    }
    return lambda name: any(part in name for part in parts)
