"""Fits a model to a binding. Refusals are derived: the config is written and read back, and what changed is lost."""

from collections.abc import Mapping
from math import log2
from typing import Any, NamedTuple

from ckptflow.bindings.binding import Binding, Fold
from ckptflow.plan.view import View, scale, shift
from ckptflow.spec import Settings, Spec
from ckptflow.spec.names import EMBEDDING, HEAD
from ckptflow.spec.settings import differences


class Fit(NamedTuple):
    wanted: Spec
    held: Spec  # what the program will read
    lost: list[str]  # the paths that cannot be held
    made_up_for: list[str]  # the paths that differ, with tensors changed to make up for it
    folds: dict[str, float]  # module -> factor

    def tensors(self, canonical: Mapping[str, View]) -> dict[str, View]:
        """The wanted model's tensors, as the held one needs them."""
        held, tensors = self.held, dict(canonical)
        if self.wanted.tied and not held.tied:
            tensors[f"{HEAD}.weight"] = tensors[f"{EMBEDDING}.weight"]
        for layer in range(held.layers if self.made_up_for else 0):
            for template, shape in (held.layer_shapes(layer) | held.output_shapes()).items():
                name, module = template.format(i=layer, e=0), template.rpartition(".")[0]
                if name.endswith(".bias"):
                    tensors.setdefault(name, View(shape))
                if module in self.folds:
                    offset = held.norms.offset if module.endswith("norm") else 0.0
                    tensors[name] = shift(scale(shift(tensors[name], offset), self.folds[module]), -offset)
        return tensors


def _rounds_nothing(fold: Fold, factor: float) -> bool:
    """Norms are stored in float32. A matrix may be in 16 bits, where only a power of two is exact."""
    return fold.module.endswith("norm") or abs(log2(factor) - round(log2(factor))) < 1e-9


def fit(spec: Spec, binding: Binding, start: Mapping[str, Any]) -> Fit:
    """A tied head can be written out, an absent bias written as zeros, and a factor folded into a tensor."""
    held = binding.read(binding.write(spec), start)
    wanted_values, held_values = Settings.of(spec), Settings.of(held)
    differing = differences(spec, held)
    made_up_for = [path for path in differing if path.endswith("bias") and held_values[path]]
    made_up_for += ["tied"] if spec.tied and not held.tied else []
    folds = {}
    for fold in binding.folds:
        factor = wanted_values[fold.path] / held_values[fold.path]
        if fold.path in differing and _rounds_nothing(fold, factor):
            folds[fold.module] = factor if fold.module.endswith("norm") else 2.0 ** round(log2(factor))
            made_up_for.append(fold.path)
    return Fit(spec, held, [path for path in differing if path not in made_up_for], made_up_for, folds)
