"""PEFT's `target_parameters` on experts, which are one 3-D parameter in memory and may lie apart in a file."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.values.adapters.base_model import BaseModel
from ckptflow.values.names import EXPERT_MATRICES
from ckptflow.values.tensors import Update


class ExpertsLora(NamedTuple):
    name: str  # of the parameter
    a: Stored  # [experts × rank, in]: expert e has the e-th run of rows
    b: Stored  # [out, rank × experts]: expert e has columns e, e + experts, ...
    rank: int
    scale: float

    @property
    def experts(self) -> int:
        return self.a.shape[0] // self.rank

    def factors(self, is_transposed: bool) -> Iterator[tuple[Stored, Stored]]:
        a, b = self.a, self.b
        for expert in range(self.experts):
            left = b.strided(
                (b.shape[0], self.rank), (b.strides[0], b.strides[1] * self.experts), expert * b.strides[1]
            )
            right = a.rows(expert * self.rank, self.rank)
            yield (right.transposed(), left.transposed()) if is_transposed else (left, right)


def _places(base: BaseModel, lora: ExpertsLora) -> list[list[str]]:
    """For each expert, the tensors that hold its rows."""
    if fused := base.find(lora.name):
        return [[fused]] * lora.experts
    module, _, parameter = lora.name.rpartition(".")
    for gate, up, down in EXPERT_MATRICES:
        matrices = [down] if parameter == "down_proj" else [gate, up]
        if base.find(f"{module}.0.{matrices[0]}.weight"):
            if base.find(f"{module}.{lora.experts}.{matrices[0]}.weight"):
                raise base.misfit(f"the base has more than {lora.experts} experts")
            return [[base.require(f"{module}.{n}.{name}.weight") for name in matrices] for n in range(lora.experts)]
    raise base.misfit(f"the base has no {lora.name}")


def _is_transposed(base: BaseModel, lora: ExpertsLora) -> bool | None:
    """Whether the base holds the transpose of B A. None if the matrices are square, so that shapes cannot tell."""
    shapes = [base.tensors[name].shape for name in _places(base, lora)[0]]
    found = (sum(shape[-2] for shape in shapes if len(shape) > 1), shapes[0][-1])
    product = (lora.b.shape[0], lora.a.shape[1])
    if found not in (product, product[::-1]) or shapes[0][:-2] not in ((), (lora.experts,)):
        raise base.misfit(f"{lora.name} is {list(shapes[0])} there, not {[lora.experts, *product]}")
    return None if product[0] == product[1] else found != product


def add_experts(base: BaseModel, loras: list[ExpertsLora], peft_version: tuple[int, ...]) -> None:
    """PEFT's order of axes has changed between versions, so shapes decide it: one module's matrices all lie alike."""
    known = {_is_transposed(base, lora) for lora in loras} - {None}
    model_type = base.config.get("model_type")
    if not known and (model_type == "gpt_oss" or (peft_version >= (0, 22) and model_type != "qwen3_vl_moe")):
        known = {model_type == "gpt_oss"}
    if loras and len(known) != 1:
        raise InputError(
            f"{base.adapter}: the shape of {loras[0].name} does not tell which way round its update goes; "
            "merge it with the version of PEFT that trained it, and convert that model"
        )
    for lora in loras:
        for expert, (names, (left, right)) in enumerate(
            zip(_places(base, lora), lora.factors(True in known), strict=True)
        ):
            rows = left.shape[0] // len(names)
            for number, name in enumerate(names):
                own = left.rows(number * rows, rows)
                base.update(name, Update(own, right, lora.scale, expert * rows * (len(base.tensors[name].shape) == 3)))
