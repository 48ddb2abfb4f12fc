"""A result says truly where it came from, and nothing of the machine that it came from."""

import json
import shutil

import pytest
from support.models import GOLDEN, edit_json, folder_bytes, save_tiny
from support.project import flip_bit

import ckptflow
from ckptflow.records.settings import Overrides, Target
from ckptflow.sources import parse_address
from ckptflow.stages.download import download
from ckptflow.stages.load import load
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save


def test_a_source_that_changes_between_the_stages_is_refused(tmp_path):
    source = shutil.copy(GOLDEN / "llmc/gpt2_fp32.bin", tmp_path / "gpt.bin")
    index = load(download(parse_address(str(source))), Overrides())
    flip_bit(source, 2000)
    with pytest.raises(ckptflow.InputError, match=r"gpt\.bin: changed since the run began"):
        save(index, remap(index, Target("hf")), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fields", [{}, {"attn_logit_softcapping": 30}], ids=["llama", "other"])
def test_paths_and_tokens_of_the_author_stay_behind(tmp_path, fields):
    source = save_tiny(tmp_path / "source")
    edit_json(source / "config.json", use_auth_token="hf_private", extra={"_name_or_path": "/private/a"}, **fields)
    edit_json(source / "tokenizer_config.json", token="hf_private", special_tokens_map_file="/private/b", kept="/c")
    folder = ckptflow.convert(source, "hf", tmp_path / "out").folder
    assert not [name for name, data in folder_bytes(folder).items() if b"private" in data]
    assert json.loads((folder / "tokenizer_config.json").read_text())["kept"] == "/c"


def test_choices_and_assumptions_are_noted(tmp_path):
    both = ckptflow.convert(GOLDEN / "llama/hf", "litgpt", tmp_path / "both", verify="none").folder
    shutil.copytree(GOLDEN / "llama/hf", both, dirs_exist_ok=True)
    assert (
        "the source is lit_model.pth" in ckptflow.convert(both, "hf", tmp_path / "a", verify="none").manifest.notes[0]
    )
    bare = GOLDEN / "llama/lit-llama.pth"
    notes = ckptflow.convert(bare, "hf", tmp_path / "b", overrides={"heads": 4}, verify="none").manifest.notes
    assert "lit-llama's default of 2048" in notes[0]
