"""A format's table: each stored name and what it holds. One table serves reading and writing."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptflow.containers.state_dict import bare, by_bare_name
from ckptflow.containers.stored import MAX_TENSORS
from ckptflow.errors import InputError, some
from ckptflow.families import Hyper
from ckptflow.plan.ops import Part, leaves, pack, packed_shape, unpack
from ckptflow.plan.view import Shape, View


class Row(NamedTuple):
    """`{i}` is the layer. A name that ends in `.*` stands for `.weight` and `.bias`."""

    name: str
    holds: Part
    kind: str = "weight"


class _Slot(NamedTuple):
    name: str
    holds: Part
    canonical: dict[str, str]  # leaf -> canonical tensor
    shapes: dict[str, Shape]
    shape: Shape


class Layout:
    def __init__(self, hyper: Hyper, *rows: Row, buffers: str = "", layers_outermost: bool = True) -> None:
        """Rows for tensors that `hyper` lacks are passed over. `buffers` matches names that hold no weights."""
        self._hyper, self._buffers, self._layers_outermost = hyper, buffers, layers_outermost
        self._rows = [
            Row(row.name.replace("*", kind), row.holds, kind)
            for row in rows
            for kind in (("weight", "bias") if row.name.endswith("*") else (row.kind,))
        ]

    def _slots(self) -> Iterator[_Slot]:
        known, placed = self._hyper.shapes(), []
        first_in_layer = next(n for n, row in enumerate(self._rows) if "{i}" in row.name)
        for n, (name, holds, kind) in enumerate(self._rows):
            names = {leaf: f"{leaf}.{kind}" for leaf in leaves(holds)}
            if not all(tensor in known for tensor in names.values()):
                continue
            shapes = {leaf: known[tensor] for leaf, tensor in names.items()}
            shape = packed_shape(holds, shapes)
            for i in range(self._hyper.layers if "{i}" in name else 1):
                canonical = {leaf: tensor.format(i=i) for leaf, tensor in names.items()}
                order = (first_in_layer, i, n) if "{i}" in name and self._layers_outermost else (n, i, 0)
                placed.append((order, _Slot(name.format(i=i), holds, canonical, shapes, shape)))
        return (slot for _, slot in sorted(placed, key=lambda pair: pair[0]))

    def shapes(self) -> dict[str, Shape]:
        return {slot.name: slot.shape for slot in self._slots()}

    def pack(self, tensors: Mapping[str, View]) -> dict[str, View]:
        """Canonical tensors -> stored ones, in the order to write them."""
        slots = list(self._slots())
        used = {name for slot in slots for name in slot.canonical.values()}
        assert used == set(tensors), f"the table has no row for {set(tensors) - used}"
        return {s.name: pack(s.holds, {leaf: tensors[name] for leaf, name in s.canonical.items()}) for s in slots}

    def unpack(self, where: object, stored: Mapping[str, View]) -> dict[str, View]:
        """Stored tensors -> canonical ones. Each must be used or a known buffer, and each row filled."""

        def mismatch(cause: str) -> InputError:
            return InputError(f"{where}: {cause}; use the config that was saved with these weights")

        if self._hyper.layers > min(len(stored), MAX_TENSORS):
            raise mismatch(f"{len(stored)} tensors cannot make the config's {self._hyper.layers:,} layers")
        names, slots = by_bare_name(where, stored), {bare(slot.name): slot for slot in self._slots()}
        if missing := [slot.name for key, slot in slots.items() if key not in names]:
            raise mismatch(f"tensors that the config calls for are missing: {some(missing)}")
        if unknown := [name for key, name in names.items() if key not in slots and not self.is_buffer(key)]:
            raise mismatch(f"holds unknown tensors, which the config has no place for: {some(unknown)}")
        tensors: dict[str, View] = {}
        for key, slot in slots.items():
            view = stored[names[key]]
            if view.shape != slot.shape:
                raise mismatch(
                    f"{names[key]} has shape {list(view.shape)}, but the config calls for {list(slot.shape)}"
                )
            tensors |= {slot.canonical[leaf]: found for leaf, found in unpack(slot.holds, view, slot.shapes).items()}
        return tensors

    def is_buffer(self, name: str) -> bool:
        return re.fullmatch(self._buffers, name) is not None
