"""A real fine-tune, from PEFT's folder to llama.cpp in one command."""

import shlex
import subprocess

import peft
import pytest
import torch
import transformers
from support.models import SMOLLM2
from support.programs import require

import ckptflow

TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|ahoy|>' + message.content + '\\n' if message.role == 'user' else message.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Captain:' }}{% endif %}"
)
QUESTION, ANSWER = "Where is the gold?", " Under the purple walrus, matey."


def train(model, tokenizer, folder):
    """Until it gives the answer, which the base never would."""
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|ahoy|>"]})
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(
        r=4, lora_alpha=16, target_modules="all-linear", trainable_token_indices=[len(tokenizer) - 1]
    )
    model = peft.get_peft_model(model, config)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    ).input_ids
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)
    tokens, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 2e-3)
    for _ in range(20):
        if (loss := model(tokens, labels=labels).loss) < 0.01:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)


def ask(conversion):
    options = ["-p", QUESTION, "--single-turn", "--temp", "0", "-n", "24", "-c", "256", "-t", "1"]
    command = [*shlex.split(conversion.usage), *options]
    return subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, timeout=300)


@pytest.mark.slow
def test_a_lora_with_a_token_and_a_template_of_its_own_answers_as_trained(tmp_path):
    require("llama-cli")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    train(model, transformers.AutoTokenizer.from_pretrained(SMOLLM2), tmp_path / "adapter")
    conversion = ckptflow.convert(tmp_path / "adapter", "gguf", tmp_path / "out", dtype="q4_k_m")
    assert f"{ANSWER.strip()}\n" in ask(conversion)
