"""Any rows and columns of any nesting of the kinds of tensor are those that numpy computes from the whole."""

from itertools import pairwise
from math import prod

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.containers.stored import Stored, as_matrix
from ckptflow.errors import InputError
from ckptflow.values import Tensor, kernels, reading, windows
from ckptflow.values.reading import Reader
from ckptflow.values.tensors import Dequantised, Joined, Merged, Packed, Part, Reshaped, Selected, Transposed, Update


class Maker:
    """Each method gives a tensor of that shape, and its values."""

    def __init__(self, draw, path):
        self.draw, self.path, self.content = draw, path, bytearray()
        self.random = np.random.default_rng(draw(st.integers(0, 99)))

    def count(self, most):
        return self.draw(st.integers(1, most))

    def keep(self, array):
        array = np.asarray(array, order=self.draw(st.sampled_from("CF")))
        strides = tuple(step // array.itemsize for step in array.strides)
        stored = Stored(str(self.path), len(self.content), str(array.dtype), array.shape, strides)
        self.content += array.tobytes(order="A")
        return stored

    def stored(self, shape, _depth=0):
        values = self.random.integers(-4, 5, shape).astype(np.float32)  # so that every sum is exact
        return self.keep(values), values

    def transposed(self, shape, depth):
        inner, values = self.any((*shape[:-2], shape[-1], shape[-2]), depth)
        return Transposed(inner), values.swapaxes(-1, -2)

    def reshaped(self, shape, depth):
        inner, values = self.any((1, prod(shape)), depth)
        return Reshaped(inner, shape), values.reshape(shape)

    def selected(self, shape, depth):
        if len(shape) > 2:
            return self.stored(shape)
        inner, values = self.any((shape[0], 2, shape[1]), depth)
        return Selected(inner, 1, ((shape[0], 2),)), values[:, 1]

    def joined(self, shape, depth):
        (height, width), parts = as_matrix(shape), []
        values = np.empty((height, width), np.float32)
        for top, bottom in pairwise(sorted({0, self.count(height), height})):
            for left, right in pairwise(sorted({0, self.count(width), width})):
                part, values[top:bottom, left:right] = self.any((bottom - top, right - left), 0)
                parts.append(Part(part, top, left))
        return Joined(shape, tuple(parts)), values.reshape(shape)

    def dequantised(self, shape, _depth):
        bits, tile, is_turned = self.count(8), (self.count(4), self.count(9)), self.draw(st.booleans())
        codes = self.random.integers(0, 1 << bits, as_matrix(shape), np.uint8)
        digits = np.unpackbits((codes.T if is_turned else codes)[..., None], axis=-1, count=bits, bitorder="little")
        stream = digits.reshape(len(digits), -1)
        words = np.packbits(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))), axis=1, bitorder="little")
        grid = (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], tile, strict=True)))
        (scales, biases), numbers = zip(self.stored(grid), self.stored(grid), strict=True)
        scale, bias = (n.repeat(tile[0], -2).repeat(tile[1], -1)[..., : shape[-2], : shape[-1]] for n in numbers)
        packed = Packed(self.keep(np.ascontiguousarray(words).view(np.int32)), bits, is_turned)
        tensor = Dequantised("test", "float32", shape, packed, "uint8", scales, tile, zero_offset=3, biases=biases)
        return tensor, (codes.reshape(shape) - np.float32(3)) * scale + bias

    def merged(self, shape, depth):
        (inner, base), (height, width), rank = self.any(shape, depth), as_matrix(shape), self.count(9)
        top = self.count(height) - 1
        (left, up), (right, down) = self.stored((height - top, rank)), self.stored((rank, width))
        values = base.reshape(height, width).copy()
        values[top:] += 0.5 * up @ down
        return Merged(inner, "float32", (Update(left, right, 0.5, top),)), values.reshape(shape)

    def any(self, shape, depth):
        kinds = [self.stored, self.dequantised, self.transposed, self.reshaped, self.selected, self.joined, self.merged]
        return self.draw(st.sampled_from(kinds if depth else kinds[:2]))(shape, depth - 1)


def indices(length):
    runs = st.tuples(*[st.integers(0, length - 1)] * 2).map(lambda ends: range(min(ends), max(ends) + 1))
    return runs | st.lists(st.integers(0, length - 1), min_size=1, max_size=length, unique=True).map(np.array)


@settings(max_examples=300)
@given(st.data())
def test_any_part_of_any_tensor(tmp_path_factory, data):
    maker = Maker(data.draw, tmp_path_factory.getbasetemp() / "values")
    shape = tuple(data.draw(st.lists(st.integers(1, 11), min_size=2, max_size=3)))
    tensor, values = maker.any(shape, 3)
    maker.path.write_bytes(maker.content)
    assert msgspec.json.decode(msgspec.json.encode(tensor), type=Tensor) == tensor
    rows, columns = (data.draw(indices(length)) for length in as_matrix(shape))
    out = np.empty((len(rows), len(columns)), np.float32, order=data.draw(st.sampled_from("CF")))
    with pytest.MonkeyPatch.context() as patch, Reader([tensor]) as reader:
        for module in (reading, windows):
            patch.setattr(module, "WINDOW_BYTES", 128)
        reader.copy(tensor, rows, columns, out.view(np.uint32))
    np.testing.assert_array_equal(out, values.reshape(as_matrix(shape))[np.ix_(rows, columns)])


def test_a_merge_is_the_same_however_it_is_cut():
    random = np.random.default_rng(0)
    left, right = random.standard_normal((7, 19), np.float32), random.standard_normal((19, 1100), np.float32)
    kernels.add_product(left, right, 0, 0.3, whole := np.zeros((7, 1100), np.float32))
    np.testing.assert_allclose(whole, 0.3 * left.astype(float) @ right, rtol=0, atol=3e-6)
    for column in (0, 511, 1099):  # one value alone takes the loop's scalar path
        kernels.add_product(left[3:4], right, column, 0.3, one := np.zeros((1, 1), np.float32))
        assert one[0, 0] == whole[3, column]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int8"])
def test_every_byte_is_torchs_number(tmp_path, dtype):
    (path := tmp_path / "codes").write_bytes(bytes(range(256)))
    tensor = Dequantised("test", "float32", (1, 256), Packed(Stored(str(path), 0, dtype, (1, 256), (256, 1))), dtype)
    with Reader([tensor]) as reader:
        found = reader.floats(tensor, range(1), range(256))[0]
    np.testing.assert_array_equal(found, torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).float())


def test_a_file_replaced_before_it_is_opened(tmp_path):
    (path := tmp_path / "shard").write_bytes(bytes(4))
    with Reader([tensor := Stored(str(path), 0, "float32", (1,), (1,))]) as reader:
        (tmp_path / "new").write_bytes(b"else")
        (tmp_path / "new").replace(path)
        with pytest.raises(InputError, match="changed while it was being read"):
            reader.bits(tensor, range(1), range(1))
