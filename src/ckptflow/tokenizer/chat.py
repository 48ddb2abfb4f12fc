"""What a chat model's prompts look like, and where its answers end."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from ckptflow.errors import ResourceError
from ckptflow.tokenizer.description import Tokenizer, merge_ids
from ckptflow.tokenizer.reading import load
from ckptflow.tokenizer.side_files import DEFAULT_TEMPLATE
from ckptflow.tokenizer.vocabulary import ADDED_TYPES

Roles = tuple[str, ...]
# Each conversation's prompt, with `message(n)` for what is said. None where the template fails or refuses.
Prompts = dict[Roles, str | None]

QUESTION: Roles = ("user",)
WITH_SYSTEM: Roles = ("system", "user")
SECOND_QUESTION: Roles = ("user", "assistant", "user")
CONVERSATIONS = (QUESTION, WITH_SYSTEM, SECOND_QUESTION, ("system", *SECOND_QUESTION, "assistant", "user"))
USER, DATE = "{prompt}", "{date}"

# transformers' own tag, which only marks the assistant's turns for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_TIMEOUT_SECONDS = 120  # for a machine that stalls. The sandbox itself limits the template's time
_TO_START_PYTHON = ("PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


def message(position: int) -> str:
    return f"ckptflow-message-{position}"


def start_rendering(tokenizer: Tokenizer) -> Callable[[], Prompts]:
    """Renders `CONVERSATIONS` in the background. Call the result to wait. Without a chat template, it gives none."""
    contents = None if tokenizer.verbatim else load(tokenizer)
    if contents is None or (vocabulary := contents.vocabulary) is None or DEFAULT_TEMPLATE not in contents.templates:
        return dict
    ids = merge_ids(contents.named, vocabulary.ids)  # a template sees none that only the model's configs state
    roles = {"bos": ids.bos, "eos": ids.eos, "pad": ids.pad, "unk": vocabulary.unknown}
    tokens = {f"{role}_token": name for role, index in roles.items() if (name := vocabulary.name(index))}
    job = {
        "template": _GENERATION_TAG.sub(r"\1\2with\3", contents.templates[DEFAULT_TEMPLATE]),
        "variables": tokens | {"add_generation_prompt": True, "tools": None, "documents": None},
        "conversations": [
            [{"role": role, "content": message(n)} for n, role in enumerate(roles)] for roles in CONVERSATIONS
        ],
        "date": DATE,
    }
    rendering = _started(json.dumps(job))

    def prompts() -> Prompts:
        if rendering.exception():
            _started.cache_clear()  # the machine may do better next time
        return dict(zip(CONVERSATIONS, rendering.result(), strict=True))

    return prompts


@lru_cache(maxsize=4)
def _started(job: str) -> Future[list[str | None]]:
    pool = ThreadPoolExecutor(1)
    rendering = pool.submit(_in_sandbox, job)
    pool.shutdown(wait=False)
    return rendering


def _in_sandbox(job: str) -> list[str | None]:
    """The process sees none of the user's tokens, and imports nothing from the working folder."""
    libraries = [
        Path(spec.origin).parents[1] for spec in map(find_spec, ("jinja2", "markupsafe")) if spec and spec.origin
    ]
    environment = {name: os.environ[name] for name in _TO_START_PYTHON if name in os.environ}
    command: list[str | Path] = [
        sys.executable,
        "-P",
        "-S",
        Path(__file__).with_name("template_sandbox.py"),
        *libraries,
    ]
    try:
        done = subprocess.run(
            command, input=job.encode(), capture_output=True, env=environment, timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        cause = f"it gave no answer in {_TIMEOUT_SECONDS} s"
    else:
        if done.returncode == 0:
            return list(json.loads(done.stdout))
        if done.returncode == -signal.SIGXCPU:
            return [None] * len(CONVERSATIONS)
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
    raise ResourceError(f"the process that renders the chat template failed ({cause}); run again")


def sample_prompt(tokenizer: Tokenizer) -> str | None:
    """The prompt for one question, whose text is `USER`. None without a chat template, or if it fails."""
    prompt = start_rendering(tokenizer)().get(QUESTION)
    return prompt and prompt.replace(message(0), USER)


def stop_strings(tokenizer: Tokenizer) -> list[str]:
    vocabulary = None if tokenizer.verbatim else load(tokenizer).vocabulary
    if vocabulary is None:
        return []
    stops = (stop for stop in tokenizer.ids.stops if stop < len(vocabulary.tokens))
    return [vocabulary.tokens[stop] for stop in stops if vocabulary.types[stop] in ADDED_TYPES]
