"""Ollama itself, served on loopback, creates models from our Modelfiles."""

import os
import socket
import subprocess
import time

import httpx2
import pytest
import transformers
from support.models import ROOT, SMOLLM2, edit_json, save_tiny
from support.programs import require
from support.tokenizers import SYSTEM_LAST_TEMPLATE, write_byte_bpe

import ckptflow

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "What is the capital of France?"}
SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = [
    [QUESTION],
    [SYSTEM, QUESTION],
    [SYSTEM, QUESTION, {"role": "assistant", "content": "Paris."}, QUESTION],
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Creates a model from a result, and returns a function that chats with it."""
    installed = ROOT / ".tools/ollama/bin/ollama"
    program = installed if installed.exists() else require("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path_factory.mktemp("ollama")
    env = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    client = httpx2.Client(base_url=f"http://{host}", timeout=300, trust_env=False)

    def create(folder):
        subprocess.run(
            [program, "create", "model", "-f", folder / "Modelfile"], env=env, check=True, capture_output=True
        )
        options = {"temperature": 0, "num_predict": 400, "num_ctx": 512, "num_thread": 1}
        request = {"model": "model", "stream": False, "options": options}
        return lambda messages, **more: client.post("/api/chat", json=request | {"messages": messages} | more).json()

    with (
        client,
        subprocess.Popen([program, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            while subprocess.run([program, "list"], env=env, capture_output=True).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield create
        finally:
            server.terminate()


def test_smollm2_answers_and_stops(ollama, tmp_path):
    chat = ollama(ckptflow.convert(f"hf://{SMOLLM2}", "gguf", tmp_path / "out", dtype="q8_0", verify="none").folder)
    answer = chat([QUESTION])
    assert "Paris" in answer["message"]["content"]
    assert answer["done_reason"] == "stop", answer
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    for messages in CONVERSATIONS:
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected


def test_a_template_of_ones_own_gives_the_same_prompt_with_one_bos(ollama, tmp_path):
    source = save_tiny(tmp_path / "source", tokenizer=False)
    write_byte_bpe(source, 301, "llama-bpe")
    turn = """{{ '{{ .Ahoy }} \"\"\"\\\\ ' + m.role + '\\u00a0\\n' + m.content + eos_token }}"""
    template = (
        "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}Arr:{% endif %}"
    )
    edit_json(source / "tokenizer_config.json", chat_template=template)
    chat = ollama(ckptflow.convert(source, "gguf", tmp_path / "out", verify="none").folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for messages in CONVERSATIONS:
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        rendered = chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert tokenizer.bos_token + rendered == expected
    ids = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    assert chat([QUESTION])["prompt_eval_count"] == len(ids)


def test_a_template_that_moves_the_system_prompt_keeps_its_turns(ollama, tmp_path):
    source = save_tiny(tmp_path / "source")
    edit_json(source / "tokenizer_config.json", chat_template=SYSTEM_LAST_TEMPLATE)
    chat = ollama(ckptflow.convert(source, "gguf", tmp_path / "out", verify="none").folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for messages in (*CONVERSATIONS[:2], CONVERSATIONS[2][1:]):
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected
