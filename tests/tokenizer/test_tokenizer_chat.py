"""Rendering a chat template, and the prompt style that LitGPT is given for it."""

import json
from unittest.mock import Mock

import pytest
from support.models import save_tiny
from support.tokenizers import CHAT_TEMPLATE, EOS, SYSTEM_LAST_TEMPLATE

import ckptflow
from ckptflow.formats.litgpt.prompt_style import config_name
from ckptflow.tokenizer import chat

CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_template(bench, template):
    folder = bench.source("llama-bpe")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    "template", [CHAT_TEMPLATE, CHAT_ML, "{{ bos_token }}{{ pad_token }}\n  {% if not tools %}\né{% endif %}"]
)
def test_a_template_renders_as_in_transformers(bench, template):
    folder = with_template(bench, template)
    bench.edit(folder / "generation_config.json", pad_token_id=599)  # which a template does not see
    prompts, tokenizer = chat.start_rendering(bench.describe(folder))(), bench.auto_tokenizer(folder)
    for roles in chat.CONVERSATIONS:
        messages = [{"role": role, "content": chat.message(n)} for n, role in enumerate(roles)]
        assert prompts[roles] == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert chat.stop_strings(bench.describe(folder)) == [EOS]


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') }}",
        "{% if %}",
        "{{ ''.__class__.__mro__ }}",
        "{{ 'a'.center(10 ** 10) }}",
        "{{ messages[0].content.center(10 ** 5) }}",
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", marks=pytest.mark.slow
        ),
    ],
)
def test_a_template_that_fails_or_runs_wild_gives_no_prompt(bench, template):
    assert chat.sample_prompt(bench.describe(with_template(bench, template))) is None


def test_a_sandbox_that_cannot_run_is_an_error_and_not_a_missing_template(bench, monkeypatch):
    tokenizer = bench.describe(with_template(bench, "Once {{ messages[0].content }}"))
    with monkeypatch.context() as stalled:
        stalled.setattr(chat, "_TIMEOUT_SECONDS", 0)
        with pytest.raises(ckptflow.ResourceError, match="no answer"):
            chat.sample_prompt(tokenizer)
    assert chat.sample_prompt(tokenizer) == "Once {prompt}"


@pytest.mark.parametrize(
    ("template", "note"),
    [
        (CHAT_ML + "{# new #}", None),
        (SYSTEM_LAST_TEMPLATE, "differs from the chat"),
        ("{{ a.b.c }}", "not be rendered"),
    ],
    ids=["ChatML", "Mistral's", "broken"],
)
def test_one_process_without_tokens_serves_every_modelfile_and_a_shortfall_is_named(
    tmp_path, monkeypatch, template, note
):
    (save_tiny(tmp_path / "source") / "chat_template.jinja").write_text(template)
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr(chat.subprocess, "run", run := Mock(wraps=chat.subprocess.run))
    result, _ = ckptflow.convert(tmp_path / "source", "gguf", tmp_path / "out", dtype="f16,f32", verify="none")
    assert [note in found for found in result.manifest.notes] == ([True] if note else [])
    assert ("TEMPLATE" in (result.folder / "Modelfile").read_text()) == (note != "not be rendered")
    assert ["secret" in call.kwargs["env"].values() for call in run.call_args_list] == [False]


@pytest.mark.parametrize(
    ("template", "style", "note"),
    [
        (CHAT_ML, "ChatML", None),
        ("<|im_start|>system\nArr!<|im_end|>\n" + CHAT_ML, "ChatML", "differs in its system message"),
        ("{{ bos_token }}[INST] {{ messages[0].content }}[/INST]", "CodeLlama", "or spacing"),
        ("{# <|im_start|> #}" + CHAT_TEMPLATE, None, "no prompt style like"),
        ("{% if %}", None, "could not be rendered"),
    ],
)
def test_the_style_follows_what_the_template_renders(bench, template, style, note):
    export = bench.export(with_template(bench, template), "litgpt")
    assert export.files.get("prompt_style.yaml") == (style and f"class_path: litgpt.prompts.{style}\n".encode())
    assert [note in found for found in export.notes] == ([True] if note else [])
    assert json.loads(export.files["tokenizer_config.json"])["chat_template"] == template


def test_a_litgpt_source_keeps_its_name_and_style(bench):
    folder = with_template(bench, CHAT_ML)
    (folder / "model_config.yaml").write_text("name: Llama-3.2-1B-Instruct")
    origin = {"format": "litgpt", "configs": {"model_config.yaml": str(folder / "model_config.yaml")}}
    assert config_name(bench.index(folder, **origin)) == "Llama-3.2-1B-Instruct"
    assert "prompt_style.yaml" not in bench.export(folder, "litgpt", **origin).files  # the name chooses one
    (folder / "prompt_style.yaml").write_text("class_path: litgpt.prompts.Alpaca\n")
    converted = bench.convert(folder, "litgpt", **origin)
    assert bench.compare(folder, converted, "litgpt") == ([], [])
    (converted / "prompt_style.yaml").write_text("class_path: litgpt.prompts.ChatML\n")
    assert "prompt_style.yaml differs" in bench.compare(folder, converted, "litgpt")[0][0]


def test_the_bos_that_litgpt_would_strip_from_smollm2s_prompts_comes_back(bench):
    source = bench.source("real-smollm2")
    back = bench.convert(bench.convert(source, "litgpt", 50_000), "hf", 50_000)
    stated, found = (json.loads((folder / "tokenizer_config.json").read_text()) for folder in (source, back))
    assert found == stated
