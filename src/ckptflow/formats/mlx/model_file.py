"""One of mlx-lm's model files, stated as its differences from the architecture's Hugging Face binding."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptflow.architectures import ARCHITECTURES, Architecture
from ckptflow.bindings import Binding, Only
from ckptflow.formats.hf.tensors import usual_rows
from ckptflow.formats.mlx.rope import TRUNCATED_YARN, YARN_AMPLITUDE
from ckptflow.formats.mlx.tensors import STACKED_EXPERTS
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import leaves
from ckptflow.spec import Spec


class ModelFile(NamedTuple):
    """mlx-lm ignores a config key that it has no field for, so `differences` must be `without` each such key."""

    differences: Binding  # named after the architecture that the result is written as
    renames: Mapping[str, str] = {}  # pattern -> replacement, in the name of every row
    eight_bits: str = ""  # matches the modules that mlx-lm keeps at 8 bits in any quantisation
    unquantised: str = ""  # matches the modules that are no linear layers, though their weight is a matrix
    is_wrapped: bool = False  # mlx-lm runs it only as the text tower of its first wrapper

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.differences.name]

    @property
    def binding(self) -> Binding:
        """No model file reads the key for the activation."""
        hf = self.architecture.hf
        usual = Binding("", TRUNCATED_YARN, YARN_AMPLITUDE, without=[hf.key_for("mlp.activation") or ""])
        return self.differences.after(usual.after(hf))

    @property
    def source_binding(self) -> Binding:
        """mlx-lm copies a config as it is, so a source's means what it means to transformers."""
        own_keys = Only("rope_traditional", self.architecture.start.get("rope.interleaved", False)), Only("model_file")
        return Binding("", *own_keys).after(self.architecture.hf)

    def _renamed(self, row: Row) -> Row:
        for pattern, replacement in self.renames.items():
            row = row._replace(name=re.sub(pattern, replacement, row.name))
        return row

    def layout(self, spec: Spec) -> Layout:
        """A row hides later ones of its name, so that a tensor which mlx-lm has not rearranged is refused."""
        binding, rows = self.binding, dict[tuple[str, ...], Row]()
        for row in map(self._renamed, (*STACKED_EXPERTS, *binding.rows(spec), *usual_rows(spec))):
            rows.setdefault((row.name, *leaves(row.holds)), row)
        return Layout(spec, rows.values(), "|".join(binding.buffers))
