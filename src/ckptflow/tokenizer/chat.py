"""What a chat model's prompts look like, and where its answers end."""

import json
import re
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from ckptflow.tokenizer.description import Tokenizer
from ckptflow.tokenizer.reading import load
from ckptflow.tokenizer.side_files import DEFAULT_TEMPLATE
from ckptflow.tokenizer.vocabulary import ADDED_TYPES

USER = "{prompt}"
# transformers' own tag, which only marks the assistant's turns for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def render(tokenizer: Tokenizer, messages: list[dict[str, str]]) -> str | None:
    """The prompt that asks for the next answer. None without a chat template, or if it fails."""
    if tokenizer.verbatim:
        return None
    contents = load(tokenizer)
    if contents.vocabulary is None or DEFAULT_TEMPLATE not in contents.templates:
        return None
    ids = {"bos_token": tokenizer.ids.bos, "eos_token": tokenizer.ids.eos, "pad_token": tokenizer.ids.pad}
    tokens = {key: contents.vocabulary.name(index) or "" for key, index in ids.items()}
    variables = tokens | {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    template = _GENERATION_TAG.sub(r"\1\2with\3", contents.templates[DEFAULT_TEMPLATE])
    return _in_sandbox(json.dumps([template, variables]))


@lru_cache(maxsize=16)
def _in_sandbox(job: str) -> str | None:
    program = Path(__file__).with_name("template_sandbox.py")
    done = subprocess.run([sys.executable, "-P", program], input=job.encode(), capture_output=True, check=False)
    return None if done.returncode else done.stdout.decode()


def sample_prompt(tokenizer: Tokenizer, system: str | None = None) -> str | None:
    """The prompt for one turn of the user's, whose text is `USER`."""
    first = [] if system is None else [{"role": "system", "content": system}]
    return render(tokenizer, [*first, {"role": "user", "content": USER}])


def stop_strings(tokenizer: Tokenizer) -> list[str]:
    vocabulary = None if tokenizer.verbatim else load(tokenizer).vocabulary
    if vocabulary is None:
        return []
    stops = (stop for stop in tokenizer.ids.stops if stop < len(vocabulary.tokens))
    return [vocabulary.tokens[stop] for stop in stops if vocabulary.types[stop] in ADDED_TYPES]
