"""Both codecs round as torch does, bit for bit."""

import numpy as np
import pytest
import torch

from ckptflow.encodings.bits import LIBRARY_CODEC, all_finite
from ckptflow.encodings.schemes import COMPILED_CODEC

codecs = pytest.mark.parametrize("codec", [LIBRARY_CODEC, COMPILED_CODEC], ids=["library", "compiled"])
halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def as_torch(bits, dtype):
    return torch.from_numpy(bits).view(getattr(torch, dtype))


@codecs
@halves
def test_every_16_bit_value_widens_as_in_torch(codec, dtype):
    expected, found = as_torch(EVERY_HALF, dtype).float().numpy(), codec.widen(EVERY_HALF, dtype)
    numbers = ~np.isnan(expected)
    assert np.array_equal(found.view(np.uint32)[numbers], expected.view(np.uint32)[numbers])
    assert np.isnan(found[~numbers]).all()


@codecs
@halves
def test_float32_rounds_as_in_torch(codec, dtype):
    # Every upper half, with the lower halves at and around each place where either dtype can tie.
    ties = np.array([(n << 12) + step for n in range(16) for step in (-1, 0, 1)]).astype(np.uint16)
    values = (EVERY_HALF.reshape(-1, 1).astype(np.uint32) << 16 | ties).view(np.float32)
    values = values[np.isfinite(values).all(axis=1)]
    assert torch.equal(
        torch.from_numpy(codec.narrow(values, dtype)).view(torch.int16),
        torch.from_numpy(values).to(getattr(torch, dtype)).view(torch.int16),
    )


@halves
def test_the_scan_knows_every_value_that_is_not_finite(dtype):
    is_finite = as_torch(EVERY_HALF, dtype).isfinite().numpy()
    assert all_finite(EVERY_HALF[is_finite], dtype)
    assert not any(all_finite(np.array([0x8001, bits, 1], np.uint16), dtype) for bits in EVERY_HALF[~is_finite])
