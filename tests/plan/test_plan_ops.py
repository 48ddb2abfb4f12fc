"""Random trees of ops, assembled from a real file, against the same steps in numpy."""

from math import prod
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.containers.stored import Stored, as_matrix, row_major
from ckptflow.engine.assembly import Assembler
from ckptflow.engine.comparing import are_equal
from ckptflow.plan import ops
from ckptflow.plan.view import batch, stack, take_rows, unbatch, whole
from ckptflow.plan.walk import Walk, compose, span
from ckptflow.values.reading import Reader

VALUES = np.arange(1, 20_000, dtype=np.float32)  # all distinct, and none is padding's zero


class Tree(NamedTuple):
    part: ops.Part
    expected: np.ndarray


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    VALUES.tofile(path := tmp_path_factory.mktemp("plan") / "values")
    return str(path)


def divisors(count):
    return st.sampled_from([n for n in range(1, count + 1) if count % n == 0])


class Forest:
    """Draws trees, whose leaves are stored tensors."""

    def __init__(self, data, path):
        self.draw, self.path, self.stored, self.arrays = data.draw, path, {}, {}

    def leaf(self, shape):
        name, start = f"t{len(self.stored)}", sum(array.size for array in self.arrays.values()) % 997
        by_columns = self.draw(st.booleans())
        strides = row_major(shape[::-1])[::-1] if by_columns else row_major(shape)
        self.stored[name] = Stored(self.path, 4 * start, "float32", shape, strides)
        self.arrays[name] = VALUES[start : start + prod(shape)].reshape(shape, order="F" if by_columns else "C")
        return Tree(name, self.arrays[name])

    def grown(self, tree):
        part, array = tree
        rows, rest = len(array), array.shape[1:]
        kinds = ["transpose", "pairs", "repeat", "pad", "scale", "alternate", "stack", "interleave", "deal", "heads"]
        kind = self.draw(st.sampled_from(kinds))
        if kind == "deal":
            groups = self.draw(divisors(rows))
            members = self.draw(divisors(rows // groups))
            dealt = array.reshape(groups, members, -1, *rest).swapaxes(0, 1).reshape(array.shape)
            return Tree(ops.DealHeads(part, groups, members), dealt)
        if kind == "heads" and rest:
            heads = self.draw(divisors(rows))
            flipped = array.reshape(heads, -1, *rest).swapaxes(1, 2).reshape(-1, rows // heads)
            return Tree(ops.TransposeHeads(part, heads), flipped)
        if kind == "pairs" and rows % 2 == 0:
            half = self.draw(divisors(rows // 2))
            return Tree(
                ops.RopePairs(part, 2 * half), array.reshape(-1, 2, half, *rest).swapaxes(1, 2).reshape(array.shape)
            )
        if kind == "repeat":
            size, times = self.draw(divisors(rows)), self.draw(st.integers(1, 3))
            return Tree(
                ops.RepeatHeads(part, size, times), array.reshape(-1, size, *rest).repeat(times, 0).reshape(-1, *rest)
            )
        if kind == "pad":
            extra = self.draw(st.integers(0, 5))
            return Tree(ops.PadRows(part, rows + extra), np.concatenate([array, np.zeros((extra, *rest))]))
        if kind == "scale":
            factor = self.draw(st.sampled_from([0.5, 4.0]))
            return Tree(ops.Scale(part, factor), array * factor)
        if kind == "alternate":
            other = self.leaf(array.shape)
            joined = np.stack([array, other.expected], 1).reshape(-1, *rest)
            return Tree(ops.Interleave(part, other.part, groups=rows), joined)
        if kind in ("stack", "interleave"):
            groups = 1 if kind == "stack" else self.draw(divisors(rows))
            trees = self.draw(st.permutations([tree, self.leaf((groups * self.draw(st.integers(1, 3)), *rest))]))
            joined = np.concatenate([each.expected.reshape(groups, -1, *rest) for each in trees], 1).reshape(-1, *rest)
            parts = [each.part for each in trees]
            return Tree(ops.Stack(*parts) if kind == "stack" else ops.Interleave(*parts, groups=groups), joined)
        return Tree(ops.Transpose(part), array.T)

    def tree(self):
        tree = self.leaf(tuple(self.draw(st.lists(st.integers(1, 12), min_size=1, max_size=2))))
        for _ in range(self.draw(st.integers(1, 4))):
            tree = self.grown(tree)
        return tree

    @property
    def views(self):
        return {name: whole(name, array.shape) for name, array in self.arrays.items()}

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.arrays.items()}

    def assembled(self, view):
        """In two chunks, cut anywhere."""
        height = as_matrix(view.shape)[0]
        cut = self.draw(st.integers(0, height))
        with Reader(self.stored.values()) as reader:
            assembler = Assembler(self.stored, reader)
            chunks = [assembler.unrounded(view, rows)[0] for rows in (range(cut), range(cut, height)) if rows]
        return np.concatenate(chunks).view(np.float32).reshape(view.shape)


@settings(max_examples=150)
@given(st.data())
def test_packing_equals_numpy(path, data):
    forest = Forest(data, path)
    part, expected = forest.tree()
    assert ops.packed_shape(part, forest.shapes) == expected.shape
    assert np.array_equal(forest.assembled(ops.pack(part, forest.views)), expected)


@settings(max_examples=150)
@given(st.data())
def test_unpacking_a_stored_tensor_gives_the_leaves(path, data):
    forest = Forest(data, path)
    part, packed = forest.tree()
    np.ascontiguousarray(packed, np.float32).tofile(f"{path}.packed")
    forest.stored["packed"] = Stored(f"{path}.packed", 0, "float32", packed.shape, row_major(packed.shape))
    views = ops.unpack(part, whole("packed", packed.shape), forest.shapes)
    assert views.keys() == forest.arrays.keys()
    for name, view in views.items():
        assert np.array_equal(forest.assembled(view), forest.arrays[name])


@settings(max_examples=150)
@given(st.data())
def test_inverse_ops_leave_one_plain_piece(path, data):
    forest = Forest(data, path)
    part, _ = forest.tree()
    assert ops.unpack(part, ops.pack(part, forest.views), forest.shapes) == forest.views


@pytest.mark.parametrize(
    "part",
    [
        ops.Stack(ops.RopePairs("q", 8), ops.RopePairs("k", 8), "v"),
        ops.Transpose(ops.Stack("q", "k", "v")),
        ops.Interleave("q", "v", "k", groups=2),
    ],
    ids=["lit-llama", "gpt2", "codegen"],
)
def test_a_format_written_as_it_was_read_is_a_plain_copy(part):
    shapes = {"q": (48, 40), "k": (16, 40), "v": (16, 40)}
    stored = whole("stored", ops.packed_shape(part, shapes))
    assert ops.pack(part, ops.unpack(part, stored, shapes)) == stored


@settings(max_examples=50)
@given(st.data())
def test_experts_stack_on_a_new_axis_and_come_apart_again(path, data):
    forest = Forest(data, path)
    part, expected = forest.tree()
    other = forest.leaf(expected.shape)
    views = [ops.pack(part, forest.views), forest.views[other.part]]
    assert np.array_equal(forest.assembled(batch(views)), np.stack([expected, other.expected]))
    for view, array in zip(unbatch(batch(views)), (expected, other.expected), strict=True):
        assert np.array_equal(forest.assembled(view), array)


@pytest.mark.parametrize("op", [lambda view: stack([view, view]), lambda view: take_rows(view, span(0, 1))])
def test_ops_refuse_a_tensor_of_three_axes(op):
    with pytest.raises(AssertionError, match="vectors and matrices"):
        op(whole("experts", (1, 4, 6)))


def test_two_halves_of_one_tensor_are_not_equal(path):
    stored = {"both": Stored(path, 0, "float32", (8, 6), (6, 1))}
    top, bottom = (take_rows(whole("both", (8, 6)), span(start, 4)) for start in (0, 4))
    assert are_equal(stored, top, top) and not are_equal(stored, top, bottom)


@settings(max_examples=20)
@given(st.data())
def test_maps_are_computed_in_float64_and_cancel(path, data):
    forest = Forest(data, path)
    name, values = forest.leaf((3, 5))
    exact = values.astype(np.float64)
    cases = {
        ops.Scale(ops.Shift(name, 1), 0.3): (exact + 1) * 0.3,
        ops.PadWithMean(name, 5): np.concatenate([exact, [exact.mean(0)] * 2]),
    }
    for part, expected in cases.items():
        np.testing.assert_allclose(forest.assembled(ops.pack(part, forest.views)), expected, rtol=1e-7)
    for part in (ops.Shift(name, 1), ops.NegativeExp(name), ops.PadWithMean(name, 5), ops.Unflatten(name, -1, 1)):
        assert ops.unpack(part, ops.pack(part, forest.views), forest.shapes) == forest.views


walks = st.builds(
    Walk,
    st.integers(0, 9),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6)), min_size=1, max_size=3).map(tuple),
)


@settings(max_examples=150)
@given(walks, st.integers(0, 9), walks)
def test_walks_compose_as_their_indices_do(walk, at, order):
    held = dict(enumerate(walk.indices(), at))
    landed = [pair for top, found in compose(walk, at, order) for pair in enumerate(found.indices(), top)]
    assert landed == [(position, held[index]) for position, index in enumerate(order.indices()) if index in held]


def test_a_permutation_of_real_size_is_a_few_integers():
    (piece,) = ops.pack(ops.RopePairs("q", 128), {"q": whole("q", (8192, 8192))}).pieces
    assert piece.rows == Walk(0, ((64, 128), (64, 1), (2, 64)))
