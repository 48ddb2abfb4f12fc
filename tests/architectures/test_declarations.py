"""Each declaration against transformers and llama.cpp."""

import pytest
import transformers
from support.architectures import FLOAT32_NOISE, rows
from support.llama_cpp import llama_cpp_logits
from support.models import hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors

from ckptflow.architectures import ARCHITECTURES
from ckptflow.spec.settings import differences

ROWS = rows()


def test_every_architecture_that_llama_cpp_runs_has_a_row():
    assert {name for name, found in ARCHITECTURES.items() if found.gguf} <= {row.model_type for row in ROWS.values()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_empty_config_means_what_it_means_to_transformers(name):
    architecture, spelt_out = ARCHITECTURES[name], transformers.AutoConfig.for_model(name).to_dict()
    empty, full = (architecture.hf.read(config, architecture.start) for config in ({}, spelt_out))
    assert not differences(empty, full)


@pytest.mark.parametrize("name", ROWS)
def test_to_gguf_and_back(tmp_path, name):
    source = save_tiny(tmp_path / "source", ROWS[name].model_type, **ROWS[name].settings)
    there = convert(source, "gguf", tmp_path / "there")
    found, expected = llama_cpp_logits(there.folder, source)
    assert (found - expected).abs().max() <= ROWS[name].error * expected.abs().max()

    back, copy = (convert(start, "hf", tmp_path / to) for start, to in ((there.folder, "back"), (source, "copy")))
    assert there.verification.function and back.verification.function and copy.verification.function
    logits = hf_logits(source)
    for result in (back, copy):
        assert (hf_logits(result.folder) - logits).abs().max() <= FLOAT32_NOISE * logits.abs().max()
    assert_same_bits(hf_tensors(copy.folder), hf_tensors(source))
