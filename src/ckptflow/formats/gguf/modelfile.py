"""Ollama's Modelfile. Ollama runs no Jinja and guesses a prompt format, so the model's own is a Go template here."""

import json
import re
from collections.abc import Callable
from itertools import pairwise
from string import Template

from ckptflow.plan.output import WeightFile
from ckptflow.tokenizer import Export, Tokenizer, chat
from ckptflow.tokenizer.generation import PREFIX

MODELFILE = "Modelfile"
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
# Before each message goes the text that the chat template puts between the previous role and its own.
_TEMPLATE = Template("""{{- $$last := "" }}
{{- range .Messages }}
{{- if eq .Role "assistant" }}
    {{- if eq $$last "" }}{{ $start_to_user }}{{ end }}{{ $user_to_assistant }}{{ $$last = "assistant" }}
{{- else if and (eq .Role "system") (eq $$last "") }}{{ $start_to_system }}{{ $$last = "system" }}
{{- else }}
    {{- if eq $$last "" }}{{ $start_to_user }}
    {{- else if eq $$last "system" }}{{ $system_to_user }}
    {{- else if eq $$last "assistant" }}{{ $assistant_to_user }}
    {{- else }}{{ "\\n\\n" }}{{ end }}{{ $$last = "user" }}
{{- end }}{{ .Content }}
{{- end }}
{{- if ne $$last "assistant" }}{{ $user_to_end }}{{ end }}""")


def start_modelfile(tokenizer: Tokenizer) -> Callable[[WeightFile], Export]:
    """The chat template is rendered meanwhile. Call the result with the first GGUF file, once it has all its keys."""
    prompts = chat.start_rendering(tokenizer)
    return lambda file: _modelfile(tokenizer, file, prompts())


def _modelfile(tokenizer: Tokenizer, file: WeightFile, prompts: chat.Prompts) -> Export:
    keys, whole = file.metadata, re.sub(r"-\d+-of-\d+(?=\.gguf$)", "", file.name)
    lines, notes = [f"FROM ./{whole}"], []
    if whole != file.name:
        lines.insert(0, f"# Ollama reads no split file. First run: llama-gguf-split --merge ./{file.name} ./{whole}")
    if joints := _joints(prompts):
        adds_bos = keys.get("tokenizer.ggml.add_bos_token") and "tokenizer.ggml.bos_token_id" in keys
        bos = keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.bos_token_id"]] if adds_bos else ""
        lines.append(f'TEMPLATE """{_go_template(joints, bos)}"""')
        if roles := next((roles for roles in prompts if prompts[roles] not in (None, _joined(joints, roles))), None):
            notes.append(f"the Modelfile's prompt differs from the chat template's for the turns {', '.join(roles)}")
    elif prompts:
        notes.append("the chat template could not be rendered for a question; add a TEMPLATE to the Modelfile")
    # A Modelfile cannot quote the others, and Ollama stops at them by their ids anyway.
    stops = [stop for stop in chat.stop_strings(tokenizer) if stop.isprintable() and '"' not in stop]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER {name} {keys[PREFIX + key]}" for key, name in _PARAMETERS.items() if PREFIX + key in keys]
    return Export({MODELFILE: "".join(f"{line}\n" for line in lines).encode()}, notes=notes)


def for_file(text: str, rename: Callable[[str], str]) -> str:
    """A Modelfile for the same GGUF files under other names."""
    head = re.match(r"(#.*\n)?FROM .*", text)
    if not head:
        return text
    return re.sub(r"(?<=\./)\S+\.gguf", lambda name: rename(name[0]), head[0]) + text[head.end() :]


def _around(prompts: chat.Prompts, roles: chat.Roles) -> list[str] | None:
    """The texts around a conversation's messages; None if the template refuses it, or drops or moves a message."""
    messages = [chat.message(position) for position in range(len(roles))]
    parts = re.split(f"({'|'.join(messages)})", prompts.get(roles) or "")
    return parts[::2] if parts[1::2] == messages else None


def _joints(prompts: chat.Prompts) -> dict[str, str] | None:
    """The text from each role's message to the next one's, under the names that `_TEMPLATE` has for them."""
    if not (question := _around(prompts, chat.QUESTION)):
        return None
    first, last = question
    # If the template has no place for a system prompt, it opens the first question.
    before_system, system_to_user, _ = _around(prompts, chat.WITH_SYSTEM) or [first, "\n\n", last]
    _, user_to_assistant, assistant_to_user, _ = _around(prompts, chat.SECOND_QUESTION) or [first, last, first, last]
    return {
        "start_to_user": first,
        "start_to_system": before_system,
        "system_to_user": system_to_user,
        "user_to_assistant": user_to_assistant,
        "assistant_to_user": assistant_to_user,
        "user_to_end": last,
    }


def _joined(joints: dict[str, str], roles: chat.Roles) -> str:
    """The prompt that `_TEMPLATE` makes of a conversation."""
    texts = [joints[f"{earlier}_to_{later}"] for earlier, later in pairwise(["start", *roles, "end"])]
    return "".join(text + chat.message(position) for position, text in enumerate(texts[:-1])) + texts[-1]


def _go_template(joints: dict[str, str], bos: str) -> str:
    """`bos` is the token that Ollama adds, which the template must therefore not."""
    texts = {name: text.removeprefix(bos) if name.startswith("start") else text for name, text in joints.items()}
    return _TEMPLATE.substitute({name: _go_string(text) for name, text in texts.items()})


def _go_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False).replace(chat.DATE, '" }}{{ currentDate }}{{ "')
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)
