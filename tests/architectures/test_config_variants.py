"""Whatever a config says, the model is right in llama.cpp or is refused. `hf` to `hf` is always right."""

import random
import shutil

import pytest
from support.architectures import FLOAT32_NOISE, one_row_for_each_graph
from support.config_variants import variants
from support.llama_cpp import llama_cpp_logits
from support.models import hf_logits, save_tiny
from support.routes import convert

from ckptflow.errors import RefusalError

ROWS = one_row_for_each_graph()
# ggml's approximations show more where a variant makes the activations larger. A lost setting costs 0.1 or more.
HEADROOM = 5


def error_of(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


def outcome(folder, row, change):
    try:
        source = save_tiny(folder / "source", row.model_type, **row.settings | change)
        logits = hf_logits(source)
    except Exception:  # transformers has no one error for a config that it cannot run
        return "invalid"
    assert error_of(hf_logits(convert(source, "hf", folder / "copy", verify="none").folder), logits) <= FLOAT32_NOISE
    try:
        there = convert(source, "gguf", folder / "there", verify="none").folder
    except RefusalError:
        return "refused"
    assert error_of(*llama_cpp_logits(there, source)) <= HEADROOM * row.error
    assert error_of(hf_logits(convert(there, "hf", folder / "back", verify="none").folder), logits) <= FLOAT32_NOISE
    return "agrees"


def check(folder, row, changes):
    outcomes, failures = set(), []
    for change in changes:
        try:
            outcomes.add(outcome(folder / "variant", row, change))
        except Exception as error:
            failures.append(f"{change}: {error!s:.120} ... {str(error)[-200:]!r}")
        shutil.rmtree(folder / "variant", ignore_errors=True)
    assert not failures, "\n".join(failures)
    return outcomes


@pytest.mark.parametrize("name", ROWS)
def test_a_few_fields(tmp_path, name):
    check(tmp_path, ROWS[name], random.Random(name).sample(list(variants(ROWS[name])), 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_every_field(tmp_path, name):
    assert {"agrees", "refused"} <= check(tmp_path, ROWS[name], variants(ROWS[name]))
