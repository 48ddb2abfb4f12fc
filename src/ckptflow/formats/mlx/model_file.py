"""One of mlx-lm's model files, stated as its differences from the architecture's Hugging Face binding."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptflow.architectures import ARCHITECTURES, Architecture
from ckptflow.bindings import Binding, Only
from ckptflow.formats.hf.tensors import usual_rows
from ckptflow.formats.mlx.rope import YARN_AS_MLX_LM_HAS_IT
from ckptflow.plan.layout import Layout, Row
from ckptflow.spec import Spec, names

_STACKED_EXPERTS = (
    Row("model.layers.{i}.mlp.switch_mlp.gate_proj.*", names.EXPERT_GATE),
    Row("model.layers.{i}.mlp.switch_mlp.up_proj.*", names.EXPERT_UP),
    Row("model.layers.{i}.mlp.switch_mlp.down_proj.*", names.EXPERT_DOWN),
)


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
        usual = Binding("", YARN_AS_MLX_LM_HAS_IT, without=[hf.key_for("mlp.activation") or ""])
        return self.differences.after(usual.after(hf))

    @property
    def source_binding(self) -> Binding:
        """mlx-lm copies a config as it is, so a source's means what it means to transformers."""
        own_keys = Only("rope_traditional", False), Only("model_file")
        return Binding("", *own_keys).after(self.architecture.hf)

    def _renamed(self, row: Row) -> Row:
        for pattern, replacement in self.renames.items():
            row = row._replace(name=re.sub(pattern, replacement, row.name))
        return row

    def layout(self, spec: Spec) -> Layout:
        binding = self.binding
        rows = (*_STACKED_EXPERTS, *binding.rows(spec), *usual_rows(spec))
        return Layout(spec, map(self._renamed, rows), "|".join(binding.buffers))
