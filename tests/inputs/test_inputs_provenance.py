"""A result says truly where it came from, and nothing of the machine that it came from."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import GOLDEN, edit_json, folder_bytes, save_tiny
from support.project import flip_bit

import ckptflow
from ckptflow.records.privacy import keys_with_paths, without_paths, without_private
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


TOKEN = "hf_private" + "A" * 27


@pytest.mark.parametrize(
    ("format", "fields"),
    [("hf", {}), ("hf", {"attn_logit_softcapping": 30}), ("gguf", {}), ("litgpt", {})],
    ids=["hf", "other architecture", "gguf", "litgpt"],
)
def test_paths_and_tokens_of_the_author_stay_behind(tmp_path, format, fields):
    source = save_tiny(tmp_path / "private source")
    nested = {"_name_or_path": "/private/a", "data": [{"path": "~/private"}, "C:\\private\\b", "kept"]}
    edit_json(source / "config.json", use_auth_token="hf_private", extra=nested, run="go --in /private/c", **fields)
    edit_json(source / "tokenizer_config.json", token="hf_private", special_tokens_map_file="/private/b", kept="/c")
    edit_json(source / "generation_config.json", token=TOKEN, cache_dir="/private/cache")
    others = {
        "README.md": "---\nbase_model: /private/base\n---\nOf [/private/base](https://huggingface.co//private/base)",
        "NOTICE": f"See /usr/share/doc, or https://me:private@example.org with {TOKEN}",
        "preprocessor_config.json": json.dumps({"size": 3, "cache_dir": "/private/c", "token": "private"}),
        "train.py": f"login({TOKEN!r})\nOpenAI('sk-proj-_private{'x' * 40}')",
        "axolotl.yml": "wandb_api_key: _private0123456789abcdef",
        "run.sh": "export WANDB_API_KEY=_private0123456789abcdef PATH=$PATH:/private/bin",
    }
    for name, text in others.items():
        (source / name).write_text(text)
    (source / "notes.txt").write_text("Café: /private/notes", "latin-1")
    (source / "state.pt").write_bytes(b"\x80" + TOKEN.encode())
    folder = ckptflow.convert(source, format, tmp_path / "out").folder
    leaks = re.compile(rb"[/\\_:\"]private")
    assert not [name for name, data in folder_bytes(folder).items() if leaks.search(data)]
    assert (folder / "NOTICE").read_text() == "See /usr/share/doc, or https://example.org with "
    if format == "hf":
        assert json.loads((folder / "tokenizer_config.json").read_text())["kept"] == "/c"
        assert json.loads((folder / "config.json").read_text())["extra"] == {"data": [{}, "kept"]}
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"size": 3}


@pytest.mark.parametrize(
    "config",
    [
        {"chat_template": "Files are in /mnt/data/x", "additional_special_tokens": ["/a/b"], "eos_token": "</s>"},
        {"url": "https://example.org/a/b?page=2", "ratio": "3/4", "command": "/no_think", "repo": "org/name"},
        {"auto_map": {"AutoModel": "model.Model"}, "codec": "/models/codec"},
        {"help": "api_key=YOUR_OPENAI_API_KEY_GOES_HERE, see task-specific-fine-tuning-of-large-models:2/3"},
        {"mm_vision_tower": "/models/clip", 3: None},
    ],
)
def test_what_the_model_needs_stays(config):
    assert without_private(config) == config


@given(
    st.recursive(
        st.text() | st.sampled_from([TOKEN, "/home/a/b", "see ~/a/b"]),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "path", "/home/a/c"]), inner),
        max_leaves=8,
    )
)
def test_a_cleaned_config_passes_the_check_before_an_upload(value):
    cleaned = without_private({"key": value})
    assert list(keys_with_paths(cleaned)) == []
    assert TOKEN not in json.dumps(cleaned)


def test_a_message_keeps_only_the_last_name_of_a_path():
    message = "/home/a b/run 1/config.json: bad; see '/tmp/x/y', hf://a/b and https://x/y/z?token=1, 3/4 of it"
    assert without_paths(message) == "config.json: bad; see 'y', hf://a/b and https://x/y/z 3/4 of it"


def test_choices_and_assumptions_are_noted(tmp_path):
    both = ckptflow.convert(GOLDEN / "llama/hf", "litgpt", tmp_path / "both", verify="none").folder
    shutil.copytree(GOLDEN / "llama/hf", both, dirs_exist_ok=True)
    assert (
        "the source is lit_model.pth" in ckptflow.convert(both, "hf", tmp_path / "a", verify="none").manifest.notes[0]
    )
    bare = GOLDEN / "llama/lit-llama.pth"
    notes = ckptflow.convert(bare, "hf", tmp_path / "b", overrides={"heads": 4}, verify="none").manifest.notes
    assert "lit-llama's default of 2048" in notes[0]
