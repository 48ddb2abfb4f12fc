"""The entries of a quantised checkpoint, which a scheme takes one weight at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any, TypeVar

from ckptflow.containers.dtypes import FLOATS
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.records.documents import as_type
from ckptflow.values.contents import Contents
from ckptflow.values.names import is_conv1d
from ckptflow.values.tensors import Tensor, Transposed

T = TypeVar("T")
Tile = tuple[int, int]


def tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def _model_dtype(config: dict[str, Any], entries: dict[str, Stored]) -> str:
    """The one that transformers would dequantise to: the config's, or else that of the unquantised weights."""
    if (stated := config.get("dtype") or config.get("torch_dtype")) in FLOATS:
        return str(stated)
    counts = Counter[str]()
    for name, tensor in entries.items():
        if tensor.dtype in FLOATS and name.endswith(".weight") and f"{name}.absmax" not in entries:
            counts[tensor.dtype] += prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default="float32")


class Entries:
    def __init__(self, config_path: Path, contents: Contents, settings: dict[str, Any]) -> None:
        self.config_path, self.config, self.settings = config_path, contents.config, settings
        self.left = {name: tensor for name, tensor in contents.tensors.items() if isinstance(tensor, Stored)}
        self.weights: dict[str, Tensor] = {}
        self.dtype = _model_dtype(self.config, self.left)

    def settings_as(self, kind: type[T]) -> T:
        return as_type(
            {key: value for key, value in self.settings.items() if value is not None}, kind, self.config_path
        )

    def unsupported(self, scheme: str) -> InputError:
        return InputError(
            f"{self.config_path}: the model is already quantised with {scheme}, which cannot be read; "
            "convert the unquantised model"
        )

    def misfit(self, name: str, cause: str) -> InputError:
        return InputError(
            f"{self.config_path}: the quantised weight {name} does not fit this config: {cause}; "
            "take the config and the weights from the same save"
        )

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, dtypes: Sequence[str] = FLOATS, shape: Sequence[int] | None = None) -> Stored:
        if not (tensor := self.left.pop(name, None)):
            raise self.misfit(name, "it is missing")
        if tensor.dtype not in dtypes or not all(tensor.shape):
            raise self.misfit(name, f"it is {tensor.dtype} {list(tensor.shape)}")
        if shape is not None and tensor.shape != tuple(shape):
            raise self.misfit(name, f"it is {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def take_matrix(self, name: str, dtypes: Sequence[str] = FLOATS) -> Stored:
        """Or a stack of matrices."""
        if len((tensor := self.take(name, dtypes)).shape) < 2:
            raise self.misfit(name, "it is not a matrix")
        return tensor

    def take_scales(
        self, name: str, shape: tuple[int, ...], choices: Iterable[Tile], dtypes: Sequence[str] = FLOATS
    ) -> tuple[Stored, Tile]:
        """With the tile that each covers: one that the config offers, a row, or a whole matrix.

        The shape of the scales alone would not do, because the last tile may be short.
        """
        scales, (*stack, height, width) = self.take(name, dtypes), shape
        for options in (set(choices), [(1, width)], [(height, width)]):
            fitting = []
            for tile in {(min(rows, height), min(columns, width)) for rows, columns in options}:
                grid = (*stack, tiles(height, tile[0]), tiles(width, tile[1]))
                is_squeezed = [n for n in scales.shape if n > 1] == [n for n in grid if n > 1] and scales.is_row_major
                if scales.shape == grid or (is_squeezed and grid[-1] == 1):
                    fitting.append((scales if scales.shape == grid else scales.strided(grid), tile))
            if len(fitting) == 1:
                return fitting[0]
        raise self.misfit(name, f"scales of {list(scales.shape)} fit no single tiling of {list(shape)}")

    def add_linear(self, name: str, weight: Tensor) -> None:
        """Quantisers replace GPT-2's layers by linear ones, which hold the transpose."""
        self.weights[name] = Transposed(weight) if is_conv1d(name, self.config) else weight
