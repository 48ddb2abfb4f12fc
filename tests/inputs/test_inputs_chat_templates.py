"""Named chat templates, which transformers keeps in a subfolder."""

import json

import pytest
from support.models import edit_json
from transformers import AutoTokenizer

import ckptflow

TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }} é", "rag": "{{ documents }}"}
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def source(copy_of):
    tokenizer = AutoTokenizer.from_pretrained(folder := copy_of("llama").path)
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)
    assert (folder / TOOL_USE).exists()
    return folder


@pytest.mark.parametrize("to", ["hf", "gguf", "litgpt"])
def test_they_survive_the_way_there_and_back(source, tmp_path, to):
    there = ckptflow.convert(source, to, tmp_path / "there", threads=1).folder
    back = ckptflow.convert(there, "hf", tmp_path / "back", threads=1).folder
    assert AutoTokenizer.from_pretrained(back).chat_template == TEMPLATES


def test_they_come_with_a_tokenizer_from_elsewhere(clean, source, tmp_path):
    result = ckptflow.convert(clean("llama"), "hf", tmp_path / "out", tokenizer=source, verify="none")
    assert TOOL_USE in result.manifest.files


@pytest.mark.parametrize(
    ("change", "failure"),
    [(lambda path: path.unlink(), "is lost"), (lambda path: path.write_text("x"), "differs from the source's")],
)
def test_verification_compares_them(source, tmp_path, change, failure):
    change(ckptflow.convert(source, "hf", tmp_path / "out", verify="none").folder / TOOL_USE)
    assert ckptflow.verify(source, tmp_path / "out", threads=1).failures == [f"the chat template 'tool_use' {failure}"]


@pytest.mark.parametrize("to", ["hf", "gguf"])
def test_they_may_be_a_mapping_in_the_config(copy_of, tmp_path, to):
    edit_json((source := copy_of("llama").path) / "tokenizer_config.json", chat_template=TEMPLATES)
    there = ckptflow.convert(source, to, tmp_path / "there", verify="tensors").folder
    back = ckptflow.convert(there, "hf", tmp_path / "back", verify="none").folder
    assert AutoTokenizer.from_pretrained(back).chat_template == TEMPLATES


def test_a_copy_whose_processor_alone_has_the_template_passes(copy_of):
    edit_json((folder := copy_of("llama").path) / "tokenizer_config.json", ["chat_template"])
    (folder / "processor_config.json").write_text(json.dumps({"chat_template": TEMPLATES["default"]}))
    assert ckptflow.verify(folder, folder, threads=1).failures == []
