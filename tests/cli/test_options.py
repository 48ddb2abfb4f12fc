"""Settings as people type them."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptflow import CkptflowError
from ckptflow.formats import FORMATS
from ckptflow.records.settings import Target
from ckptflow.stages.options import parse_card, parse_card_assignments, parse_target
from ckptflow.stages.spellings import DTYPES


def test_a_setting_that_changes_no_byte_is_dropped():
    settings = {"imatrix": "/i.gguf", "name": "pirate", "card": {"license": "mit"}}
    assert parse_target("meta", "native", "1GB", **settings) == Target("meta")
    assert parse_target("gguf", "q8_0", **settings) == Target("gguf", "q8_0", name="pirate", card={"license": "mit"})
    assert len({parse_target("gguf", "q4_0", **settings), parse_target("gguf", "Q4_0", **settings)}) == 1


def test_a_gguf_is_split_only_when_a_size_is_given():
    assert not parse_target("gguf").split and parse_target("gguf", "native", "5GB").split
    assert parse_target("hf", "native", "5GB") == parse_target("hf")


def test_a_card_is_the_same_from_a_config_and_a_command_line():
    card = {"base_model": "org/base", "language": ["no"], "license": "apache-2.0", "tags": ["a", "b", "c"]}
    words = ["tags=[a, b]", "license=apache-2.0", "tags=c", "language=no", "base_model=org/base"]
    assert parse_card_assignments(words) == card == parse_card(card | {"base_model": ["org/base"], "tags": "a,b,c"})


def test_a_name_that_is_a_path_is_refused():
    with pytest.raises(CkptflowError, match="name: holds"):
        parse_target("gguf", name="/home/me/pirate")


def test_norwegian_is_not_taken_for_false():
    with pytest.raises(CkptflowError, match="quote it"):
        parse_card({"language": ["en", False]})


def test_a_card_with_a_private_path_is_refused():
    with pytest.raises(CkptflowError, match="a path of this machine"):
        parse_card_assignments(["datasets=/home/me/data.jsonl"])


@pytest.mark.parametrize(
    ("format", "dtype", "answer"),
    [
        ("ollama", "native", "'ollama' is a program, not a format; it reads the format gguf"),
        ("llama.cpp", "native", "it reads the format gguf"),
        ("vLLM", "native", "it reads the format hf"),
        ("llama", "native", "is a model, not a format"),
        ("gptq", "native", "does not write gptq"),
        ("onnx", "native", "does not write onnx"),
        ("Q8_0", "native", "is a dtype, not a format; give it as the dtype of gguf"),
        ("gguf", "q2_k", "q2_k is a GGUF type that ckptflow does not write"),
        ("gguf", "q4_1", r"does not write; .* Of those, .*q4_0.* about 4 bits"),
        ("gguf", "4bit", r"4bit.*Of those, .*q4_0"),
        ("gguf", "awq", "no dtype called awq"),
        ("hf", "float64", "no dtype called float64"),
        ("hf", "gguf", "is a format, not a dtype"),
        ("hf", "q8_0", "hf cannot hold q8_0, which is a dtype of gguf"),
        ("tarball", "native", "unknown format 'tarball'; Choose from"),
    ],
)
def test_a_real_name_gets_the_true_answer_and_no_guess(format, dtype, answer):
    with pytest.raises(CkptflowError, match=answer) as raised:
        parse_target(format, dtype)
    assert "did you mean" not in str(raised.value)


@pytest.mark.parametrize(
    ("format", "dtype", "meant"),
    [
        ("ggfu", "native", "gguf"),
        ("litgtp", "native", "litgpt"),
        ("hf", "flaot16", "float16"),
        ("gguf", "q8_o", "q8_0"),
    ],
)
def test_a_slip_gets_the_name_that_was_meant(format, dtype, meant):
    with pytest.raises(CkptflowError, match=f"did you mean '{meant}'"):
        parse_target(format, dtype)


@given(st.sampled_from([*FORMATS]) | st.text(max_size=8), st.sampled_from(DTYPES) | st.text(max_size=8))
def test_any_words_give_a_target_that_the_format_holds_or_one_of_our_errors(format, dtype):
    with suppress(CkptflowError):
        target = parse_target(format, dtype)
        assert target.dtype in ("native", *FORMATS[target.format].dtypes)


def test_no_two_names_share_a_spelling():
    for name, found in FORMATS.items():
        for dtype in found.dtypes:
            assert parse_target(name.upper(), dtype.upper().replace("_", "-")) == Target(name, dtype)
