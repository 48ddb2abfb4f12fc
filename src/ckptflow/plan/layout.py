"""A format's table: each stored name and what it holds. One table serves reading and writing."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ckptflow.containers.state_dict import bare
from ckptflow.errors import InputError, some
from ckptflow.plan.ops import Part, leaves, pack, packed_shape, unpack
from ckptflow.plan.view import Shape, View, batch, unbatch
from ckptflow.spec import Spec
from ckptflow.spec.names import Shapes

ADVICE = "use the config that was saved with these weights"


class Row(NamedTuple):
    """`{i}` is the layer. A name that ends in `.*` stands for `.weight` and `.bias`.

    A row that holds experts gives a tensor for each if its name has `{e}`, and otherwise one with an axis for them.
    """

    name: str
    holds: Part
    kind: str = "weight"

    @property
    def has_experts(self) -> bool:
        return any("{e}" in leaf for leaf in leaves(self.holds))


class MismatchError(InputError):
    """The stored tensors are not those that the config calls for."""

    def __init__(self, message: str, missing: Iterable[str] = (), unknown: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.missing, self.unknown = list(missing), list(unknown)


class _Slot(NamedTuple):
    """One stored tensor."""

    name: str
    holds: Part
    shapes: Shapes  # of the leaves
    shape: Shape
    canonical: list[dict[str, str]]  # leaf -> canonical tensor; once, or for each expert of a batch
    is_batch: bool


class Layout:
    def __init__(self, spec: Spec, rows: Iterable[Row], buffers: str = "", *, layers_outermost: bool = True) -> None:
        """Rows for tensors that `spec` lacks are passed over. `buffers` matches names that hold no weights.

        Where several rows hold one tensor, the first is written, and whichever is stored, by name and shape, is read.
        """
        self._spec, self._buffers, self._layers_outermost = spec, buffers, layers_outermost
        self._rows = [
            Row(row.name.replace("*", kind), row.holds, kind)
            for row in rows
            for kind in (("weight", "bias") if row.name.endswith("*") else (row.kind,))
        ]
        self._tensors = [[f"{leaf}.{row.kind}" for leaf in leaves(row.holds)] for row in self._rows]

    def _chosen_rows(self, shapes: Shapes, layer: int, stored: Mapping[str, Shape]) -> list[tuple[int, Row]]:
        """Each with the place of its first tensor in `shapes`."""
        places = {tensor: place for place, tensor in enumerate(shapes)}
        meanings: dict[str, list[str]] = {}  # a name stands for what its first row says
        fitting = [
            (row, tensors)
            for row, tensors in zip(self._rows, self._tensors, strict=True)
            if set(tensors) <= places.keys() and meanings.setdefault(row.name, tensors) == tensors
        ]

        def misfit(row: Row) -> int:
            found = stored.get(bare(row.name.format(i=layer, e=0)))
            return 2 if found is None else int(found != self._shape_of(row, shapes))

        chosen = []
        for row, tensors in sorted(fitting, key=lambda pair: misfit(pair[0])):
            if all(tensor in places for tensor in tensors):
                chosen.append((min(places.pop(tensor) for tensor in tensors), row))
        assert not places, f"the table has no row for {list(places)}"
        return chosen

    def _shape_of(self, row: Row, known: Shapes) -> Shape:
        shape = packed_shape(row.holds, {leaf: known[f"{leaf}.{row.kind}"] for leaf in leaves(row.holds)})
        return (self._spec.experts.count, *shape) if row.has_experts and "{e}" not in row.name else shape

    def _slots_of(self, row: Row, known: Shapes, layer: int) -> Iterator[_Slot]:
        shapes, shape = {leaf: known[f"{leaf}.{row.kind}"] for leaf in leaves(row.holds)}, self._shape_of(row, known)
        experts = range(self._spec.experts.count if row.has_experts else 1)
        canonical = [{leaf: f"{leaf.format(i=layer, e=e)}.{row.kind}" for leaf in shapes} for e in experts]
        if row.has_experts and "{e}" not in row.name:
            yield _Slot(row.name.format(i=layer), row.holds, shapes, shape, canonical, True)
            return
        for e in experts:
            yield _Slot(row.name.format(i=layer, e=e), row.holds, shapes, shape, canonical[e : e + 1], False)

    def _slots(self, stored: Mapping[str, Shape] = {}) -> list[_Slot]:
        spec, placed = self._spec, []
        layers = [(1, layer, spec.layer_shapes(layer)) for layer in range(spec.layers)]
        for stage, layer, shapes in [(0, 0, spec.input_shapes()), *layers, (2, 0, spec.output_shapes())]:
            for place, row in self._chosen_rows(shapes, layer, stored):
                order = (stage, layer, place) if self._layers_outermost else (stage, place, layer)
                placed += [(order, slot) for slot in self._slots_of(row, shapes, layer)]
        return [slot for _, slot in sorted(placed, key=lambda pair: pair[0])]

    def shapes(self) -> dict[str, Shape]:
        return {slot.name: slot.shape for slot in self._slots()}

    def pack(self, tensors: Mapping[str, View]) -> dict[str, View]:
        """Canonical tensors -> stored ones, in the order to write them."""
        packed, unused = {}, set(tensors)
        for slot in self._slots():
            views = [pack(slot.holds, {leaf: tensors[name] for leaf, name in of.items()}) for of in slot.canonical]
            packed[slot.name] = batch(views) if slot.is_batch else views[0]
            unused.difference_update(name for of in slot.canonical for name in of.values())
        assert not unused, f"the table has no row for {some(sorted(unused))}"
        return packed

    def unpack(self, where: object, stored: Mapping[str, View], names: Mapping[str, str]) -> dict[str, View]:
        """Stored tensors -> canonical ones. Each must be used or a known buffer, and each row filled.

        `names` gives the name in `stored` for each bare name.
        """
        slots = {
            bare(slot.name): slot for slot in self._slots({key: stored[name].shape for key, name in names.items()})
        }
        if missing := [slot.name for key, slot in slots.items() if key not in names]:
            cause = f"tensors that the config calls for are missing: {some(missing)}"
            raise MismatchError(f"{where}: {cause}; {ADVICE}", missing=missing)
        tensors: dict[str, View] = {}
        for key, slot in slots.items():
            view = stored[names[key]]
            if view.shape != slot.shape:
                cause = f"{names[key]} has shape {list(view.shape)}, but the config calls for {list(slot.shape)}"
                raise MismatchError(f"{where}: {cause}; {ADVICE}")
            for canonical, part in zip(slot.canonical, unbatch(view) if slot.is_batch else [view], strict=True):
                tensors |= {canonical[leaf]: found for leaf, found in unpack(slot.holds, part, slot.shapes).items()}
        if unknown := [name for key, name in names.items() if key not in slots and not self._is_buffer(key)]:
            cause = f"holds unknown tensors, which the config has no place for: {some(unknown)}"
            raise MismatchError(f"{where}: {cause}; {ADVICE}", unknown=unknown)
        return tensors

    def _is_buffer(self, name: str) -> bool:
        return re.fullmatch(self._buffers, name) is not None
