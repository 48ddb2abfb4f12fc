"""The storage check passes whatever ggml writes, and fails what has been changed."""

import gguf
import numpy as np
import pytest
import torch
from support.ggml import WIDTH, WRITTEN, ggml_quantize, hard_rows, importances, kind_of, ordinary_rows

from ckptflow.containers.dtypes import DTYPES, QUANTISED
from ckptflow.verification.quantised import ERROR_BOUNDS, caveats, count_wrong, ggml_weight

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# Which bytes of a block hold values. The others hold scales.
VALUE_BYTES = {
    **dict.fromkeys(("q8_0", "q4_0", "q5_0", "iq4_nl"), slice(2, None)),
    **dict.fromkeys(("q4_1", "q5_1"), slice(4, None)),
    **dict.fromkeys(("q4_k", "q5_k"), slice(16, None)),
    "q3_k": slice(96),
    "q6_k": slice(192),
    "iq4_xs": slice(8, None),
}


def weight_of(blocks, dtype):
    shape = gguf.quant_shape_from_byte_shape(blocks.shape, kind_of(dtype))
    return ggml_weight(shape, dtype, lambda rows: torch.from_numpy(blocks[rows.start : rows.stop]))


def wrong(values, blocks, dtype, importance=None):
    stored, rows = weight_of(blocks, dtype), range(len(values))
    return count_wrong(torch.from_numpy(values), stored, rows, foreign=True, weighted=importance is not None)


def flips(blocks, places):
    for place in places:
        for bit in range(8):
            changed = blocks.copy()
            changed.flat[place] ^= 1 << bit
            yield changed


def one_block(dtype, importance=None):
    size = DTYPES[dtype].block
    values, importance = ordinary_rows(1)[:, :size], None if importance is None else importance[:size]
    return values, ggml_quantize(values, dtype, importance), np.arange(DTYPES[dtype].size)


def test_every_type_that_the_gguf_package_decodes_is_read_and_checked():
    known = {kind.name.lower(): (kind, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.quants._type_traits}
    del known["bf16"]
    assert {name: (DTYPES[name].ggml, DTYPES[name].block, DTYPES[name].size) for name in QUANTISED} == known
    assert {*WRITTEN, "mxfp4", *ERROR_BOUNDS} == set(known)


@pytest.mark.parametrize("importance", importances())
@pytest.mark.parametrize("dtype", [*WRITTEN, "mxfp4"])
def test_what_ggml_writes_decodes_as_in_the_gguf_package_and_passes(dtype, importance):
    importance = importances()[importance]
    for kind, values in hard_rows().items():
        blocks = ggml_quantize(values, dtype, importance)
        decoded = weight_of(blocks, dtype).values(range(len(values))).numpy()
        assert np.array_equal(decoded, gguf.dequantize(blocks, kind_of(dtype))), kind
        assert wrong(values, blocks, dtype, importance) == 0, kind


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_what_the_gguf_package_writes_passes(dtype):
    values = np.concatenate(list(hard_rows().values()))
    assert wrong(values, gguf.quantize(values, kind_of(dtype)), dtype) == 0


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_any_flipped_bit_fails_a_type_that_is_made_without_a_search(dtype):
    values, blocks, places = one_block(dtype)
    assert all(wrong(values, changed, dtype) for changed in flips(blocks, places))


@pytest.mark.parametrize("importance", ["plain", "mild"])
@pytest.mark.parametrize("dtype", ["q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"])
def test_any_flipped_bit_in_a_value_fails(dtype, importance):
    values, blocks, places = one_block(dtype, importance := importances()[importance])
    assert all(wrong(values, changed, dtype, importance) for changed in flips(blocks, places[VALUE_BYTES[dtype]]))


def has_a_nearer_level(values, blocks, dtype):
    """By the `gguf` package alone: it decodes the block's scales with every level that a value could have."""
    filled, places = blocks.repeat(256, axis=0), np.arange(blocks.size)[VALUE_BYTES[dtype]]
    filled[:, places] = np.random.default_rng(0).integers(0, 256, (256, len(places)))
    distances = np.abs(gguf.dequantize(np.concatenate([blocks, filled]), kind_of(dtype)) - values)
    return not (distances[0] <= distances.min(axis=0) * 1.001).all()


@pytest.mark.parametrize("importance", ["plain", "mild"])
@pytest.mark.parametrize("dtype", ["q3_k", "q4_k", "q5_k", "q6_k"])
def test_a_flipped_bit_in_a_scale_fails_if_it_changes_a_nearest_level_or_drops_a_group(dtype, importance):
    values, blocks, places = one_block(dtype, importance := importances()[importance])
    harmful = [
        changed
        for changed in flips(blocks, np.delete(places, VALUE_BYTES[dtype]))
        if has_a_nearer_level(values, changed, dtype)
        or not gguf.dequantize(changed, kind_of(dtype)).reshape(-1, 16).any(axis=1).all()
    ]
    twice = values.repeat(2, axis=0)
    assert len(harmful) > 80
    assert all(wrong(twice, np.concatenate([blocks, changed]), dtype, importance) for changed in harmful)


@pytest.mark.parametrize(("dtype", "share"), [("q4_0", 0.02), ("q5_0", 0.02), ("q4_1", 0.06), ("q5_1", 0.06)])
def test_the_slack_under_an_imatrix_hides_few_flipped_values(dtype, share):
    values, importance = ordinary_rows(1), importances()["mild"]
    blocks = ggml_quantize(values, dtype, importance)
    places = np.arange(blocks.size).reshape(-1, DTYPES[dtype].size)[:4, VALUE_BYTES[dtype]].ravel()
    assert np.mean([not wrong(values, changed, dtype, importance) for changed in flips(blocks, places)]) < share


@pytest.mark.parametrize("importance", ["plain", "mild"])
@pytest.mark.parametrize("dtype", [*WRITTEN, "mxfp4"])
def test_a_slightly_tuned_model_and_a_blank_one_fail(dtype, importance):
    values, importance = ordinary_rows(8), importances()[importance]
    assert wrong(values, ggml_quantize(values + 0.05 * ordinary_rows(8, 1), dtype, importance), dtype, importance)
    assert wrong(values, ggml_quantize(values * 0, dtype, importance), dtype, importance) == values.size


def test_nearest_levels_under_scales_that_are_far_too_coarse_fail():
    values = ordinary_rows(2)
    blocks = np.zeros((values.size // 256, 210), np.uint8)
    blocks[:, 128:192], blocks[:, 192:208], blocks[:, 208:] = 0xAA, 1, np.float16([1]).view(np.uint8)  # all level 0
    assert wrong(values, blocks.reshape(2, -1), "q6_k") == values.size


@pytest.mark.parametrize("dtype", [pytest.param(t, marks=[pytest.mark.slow] * ("iq" in t)) for t in ERROR_BOUNDS])
def test_a_type_that_is_only_read_is_held_to_a_bound_on_its_error(dtype):
    values, importance = ordinary_rows(8), importances()["mild"]
    blocks = ggml_quantize(values, dtype, importance)
    assert wrong(values, blocks, dtype, importance) == 0
    assert wrong(ordinary_rows(8, 1), blocks, dtype, importance) == 8 * WIDTH
    assert dtype in caveats([dtype, "q4_k"])[0] and not caveats(["q4_k"])
