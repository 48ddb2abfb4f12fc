"""A failed verification means only that the result differs. Nothing else may pass for one, or for a pass."""

import pytest
from support.models import save_tiny
from support.routes import convert

from ckptflow import ResourceError
from ckptflow.verification.workers import Workers

NO_MEMORY = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4194304 bytes")


def raiser(error):
    def method(*args, **kwargs):
        raise error

    return method


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
@pytest.mark.parametrize("method", ["multiply", "are_identical"])  # in the source's pass, and in the result's
@pytest.mark.parametrize(("error", "seen"), [(NO_MEMORY, ResourceError), (KeyError("a bug"), KeyError)])
def test_a_bug_or_a_lack_of_memory_in_our_code_is_reported_as_that(
    tmp_path, monkeypatch, model_type, method, error, seen
):
    monkeypatch.setattr(Workers, method, raiser(error))
    with pytest.raises(seen):
        convert(save_tiny(tmp_path / "source", model_type), "hf", tmp_path / "out")


def test_a_lack_of_memory_in_transformers_code_is_no_misfit(tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "source")
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", raiser(NO_MEMORY))
    with pytest.raises(ResourceError, match="out of memory"):
        convert(source, "gguf", tmp_path / "out")
