"""Each kernel gives the bytes that ggml gives."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.ggml import WIDTH, WRITTEN, ggml_quantize, hard_rows, importances, kind_of

from ckptflow.encodings.schemes import COMPILED_CODEC, encode

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kinds_that_differ(dtype, importance):
    return [
        kind
        for kind, rows in hard_rows().items()
        if not np.array_equal(encode(rows, dtype, importance=importance)[0], ggml_quantize(rows, dtype, importance))
    ]


@pytest.mark.parametrize("importance", importances())
@pytest.mark.parametrize("dtype", WRITTEN)
def test_hard_rows_give_ggmls_bytes(dtype, importance):
    assert not kinds_that_differ(dtype, importances()[importance])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    arrays(np.float32, (1, 256), elements=st.floats(-1024, 1024, width=32)),
    st.none() | arrays(np.float32, 256, elements=st.floats(0, 1024, width=16)),
)
def test_any_row_gives_ggmls_bytes(row, importance):
    for dtype in WRITTEN:
        assert np.array_equal(encode(row, dtype, importance=importance)[0], ggml_quantize(row, dtype, importance)), (
            dtype
        )


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["generic", "haswell"])
def test_the_bytes_do_not_depend_on_the_width_of_vectors(tmp_path, processor):
    features = {"generic": "", "haswell": "+avx2,+fma,+f16c"}[processor]
    if features and not np._core._multiarray_umath.__cpu_features__.get("AVX2"):
        pytest.skip("this processor has no AVX2")
    variables = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "hard_rows", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and f"{len(importances()) * len(WRITTEN)} passed" in done.stdout, done.stdout


@pytest.mark.parametrize("dtype", WRITTEN)
def test_a_scale_beyond_float16_is_refused(dtype):
    with pytest.raises(OverflowError):
        encode(hard_rows()["ordinary"] * 1e12, dtype)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_compiled_decoders_equal_the_gguf_package(dtype):
    blocks = ggml_quantize(np.concatenate(list(hard_rows().values())), dtype)
    assert COMPILED_CODEC.widen(blocks, dtype).tobytes() == gguf.dequantize(blocks, kind_of(dtype)).tobytes()


def test_mxfp4_values_are_encoded_without_loss():
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (253, WIDTH // 32, 17), np.uint8)
    blocks[:, :, 1:] &= np.repeat([0xFF, 0xDD, 0xBB, 0x99, 0x88, 0xFF, 0xFF, 0xFF], 2).astype(np.uint8)[:, None]
    blocks[:, :, 0] = np.arange(253)[:, None]  # every exponent that float32 holds, under small peaks too
    values = gguf.dequantize(blocks.reshape(253, -1), kind_of("mxfp4"))
    assert np.array_equal(gguf.dequantize(encode(values, "mxfp4")[0], kind_of("mxfp4")), values)
