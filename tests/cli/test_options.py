"""Settings as people type them."""

from ckptflow.records.settings import Target
from ckptflow.stages.options import parse_card, parse_card_assignments, parse_target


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
