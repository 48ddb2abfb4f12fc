"""Ollama's Modelfile. Ollama runs no Jinja and guesses a prompt format, so the model's own is a Go template here."""

import json
import re
from collections.abc import Callable
from string import Template

from ckptflow.plan.index import Index
from ckptflow.plan.output import WeightFile
from ckptflow.tokenizer import Tokenizer, chat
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
    {{- if eq $$last "" }}{{ $before_user }}{{ end }}{{ $user_to_assistant }}{{ $$last = "assistant" }}
{{- else if and (eq .Role "system") (eq $$last "") }}{{ $before_system }}{{ $$last = "system" }}
{{- else }}
    {{- if eq $$last "" }}{{ $before_user }}
    {{- else if eq $$last "system" }}{{ $system_to_user }}
    {{- else if eq $$last "assistant" }}{{ $assistant_to_user }}
    {{- else }}{{ "\\n\\n" }}{{ end }}{{ $$last = "user" }}
{{- end }}{{ .Content }}
{{- end }}
{{- if ne $$last "assistant" }}{{ $after_user }}{{ end }}""")
_MESSAGE = "ckptflow-message"


def modelfile_for(index: Index, file: WeightFile) -> dict[str, bytes]:
    """`file` is a result's first weight file, with all its keys. Empty unless it is a GGUF."""
    if file.container != "gguf":
        return {}
    keys, whole = file.metadata, re.sub(r"-\d+-of-\d+(?=\.gguf$)", "", file.name)
    lines = [f"FROM ./{whole}"]
    if whole != file.name:
        lines.insert(0, f"# Ollama reads no split file. First run: llama-gguf-split --merge ./{file.name} ./{whole}")
    adds_bos = keys.get("tokenizer.ggml.add_bos_token") and "tokenizer.ggml.bos_token_id" in keys
    bos = keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.bos_token_id"]] if adds_bos else ""
    if template := _go_template(index.tokenizer, bos):
        lines.append(f'TEMPLATE """{template}"""')
    # A Modelfile cannot quote the others, and Ollama stops at them by their ids anyway.
    stops = [stop for stop in chat.stop_strings(index.tokenizer) if stop.isprintable() and '"' not in stop]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER {name} {keys[PREFIX + key]}" for key, name in _PARAMETERS.items() if PREFIX + key in keys]
    return {MODELFILE: "".join(f"{line}\n" for line in lines).encode()}


def for_file(text: str, rename: Callable[[str], str]) -> str:
    """A Modelfile for the same GGUF files under other names."""
    head = re.match(r"(#.*\n)?FROM .*", text)
    if not head:
        return text
    return re.sub(r"(?<=\./)\S+\.gguf", lambda name: rename(name[0]), head[0]) + text[head.end() :]


def _between(tokenizer: Tokenizer, *roles: str) -> list[str] | None:
    """The text around the messages of such a conversation; None if the template refuses it or drops a message."""
    rendered = chat.render(tokenizer, [{"role": role, "content": _MESSAGE} for role in roles])
    return parts if rendered and len(parts := rendered.split(_MESSAGE)) == len(roles) + 1 else None


def _go_template(tokenizer: Tokenizer, bos: str) -> str | None:
    """`bos` is the token that Ollama adds, which the template must therefore not."""
    if not (question := _between(tokenizer, "user")):
        return None
    first, last = question
    turns = _between(tokenizer, "system", "user", "assistant", "user")
    if not turns:  # a system prompt then opens the first question
        without_system = _between(tokenizer, "user", "assistant", "user") or [first, last, first, last]
        turns = [first, "\n\n", *without_system[1:]]
    before_system, system_to_user, user_to_assistant, assistant_to_user, _ = turns
    texts = {
        "before_user": first.removeprefix(bos),
        "before_system": before_system.removeprefix(bos),
        "system_to_user": system_to_user,
        "user_to_assistant": user_to_assistant,
        "assistant_to_user": assistant_to_user,
        "after_user": last,
    }
    return _TEMPLATE.substitute({name: _go_string(text) for name, text in texts.items()})


def _go_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False).replace("{date}", '" }}{{ currentDate }}{{ "')  # as `render` marks it
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)
