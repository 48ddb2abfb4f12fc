"""The tensors of an adapter's base, found by the names that the adapter uses."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ckptflow.containers.dtypes import FLOATS
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.values.contents import Contents
from ckptflow.values.names import common_name
from ckptflow.values.tensors import Merged, Tensor, Transposed, Update

_EMBEDDING = re.compile(r"(decoder\.)?(embed_tokens|wte|embed_in|word_embeddings|embeddings?|shared)\.weight")


class BaseModel:
    """Collects what an adapter changes, and gives the result as `contents`."""

    def __init__(self, adapter: Path, base: Contents) -> None:
        self.adapter, self.config, self.tensors = adapter, dict(base.config), dict(base.tensors)
        self._base = base
        self._names = {common_name(name, base.config): name for name in base.tensors}
        self._updates: dict[str, list[Update]] = defaultdict(list)
        self._magnitudes: dict[str, tuple[Stored, bool]] = {}
        self.embedding = next((name for key, name in self._names.items() if _EMBEDDING.fullmatch(key)), None)

    def misfit(self, cause: str) -> InputError:
        folder = Path(next(iter(self._base.tensors.values())).path).parent
        return InputError(
            f"{self.adapter}: does not fit the base in {folder}: {cause}; "
            "give the model that it was trained on as `base`"
        )

    def find(self, name: str) -> str | None:
        return name if name in self.tensors else self._names.get(common_name(name, self.config))

    def require(self, name: str) -> str:
        if not (found := self.find(name)):
            raise self.misfit(f"the base has no {name}")
        return found

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        self._names[common_name(name, self.config)], self.tensors[name] = name, tensor

    @property
    def text_config(self) -> dict[str, Any]:
        """Empty unless the model is multimodal."""
        text = self.config.get("text_config")
        return text if isinstance(text, dict) else {}

    def set_config(self, key: str, value: Any) -> None:
        if text := self.text_config:
            self.config["text_config"] = text | {key: value}
        if not text or key in self.config or key == "tie_word_embeddings":
            self.config[key] = value

    def replace(self, name: str, tensor: Tensor) -> None:
        """The base's dtype stays the one that `native` writes."""
        dtype = self.tensors[name].dtype
        self.tensors[name] = Merged(tensor, dtype) if dtype != tensor.dtype and dtype in FLOATS else tensor

    def update(self, name: str, update: Update) -> None:
        self._updates[name].append(update)

    def rescale(self, name: str, magnitudes: Stored, by_columns: bool) -> None:
        """DoRA. With `by_columns`, the tensor's updates are those of its transpose."""
        self._magnitudes[name] = magnitudes, by_columns

    def _merged(self, name: str) -> Tensor:
        tensor, updates = self.tensors[name], tuple(self._updates[name])
        magnitudes, by_columns = self._magnitudes.get(name, (None, False))
        merged = Merged(Transposed(tensor) if by_columns else tensor, tensor.dtype, updates, magnitudes)
        return Transposed(merged) if by_columns else merged

    def contents(self) -> Contents:
        merged = {name: self._merged(name) for name in self._updates}
        dtypes = " and ".join(sorted({tensor.dtype for tensor in merged.values()})) or "dtype"
        note = (
            f"the adapter is merged into {len(merged):,} tensors of its base in float32, and then rounded once; "
            f"`native` means the base's {dtypes}"
        )
        return Contents(self.config, self.tensors | merged, (*self._base.notes, note))
