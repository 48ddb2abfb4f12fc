"""Keeps access tokens and the paths of the author's machine out of results, which may be published."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar, cast

Document = TypeVar("Document")

_SECRET_KEY = re.compile(
    r"token|(.*_)?(auth|access|api|hf|hub|huggingface|session|bearer)_token"
    r"|(.*[_-])?(api[_-]?key|access_key(_id)?|secret(_key)?|password|authorization)",
    re.IGNORECASE,
)
_TOKEN = (  # the Hub's and GitHub's; Weights & Biases'; OpenAI's and Anthropic's
    r"(?:(?:hf_(?:oauth_)?|api_org_|gh[opsu]_)[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{30,}"
    r"|\bsk-(?:(?:proj|svcacct|ant|or)-[\w-]{32,}|[A-Za-z0-9]{32,}))"
)
_SECRET = re.compile(rf"\b{_TOKEN}|(?<=://)[^/\s:@'\"]+:[^/\s@'\"]+@")  # or the password in a URL
# In YAML, a script or a manual. A variable's name or a placeholder is shorter, or has fewer digits.
_ASSIGNED_SECRET = re.compile(
    r"(?i)((?:api[_-]?key|access[_-]key|secret(?:[_-]key)?|password|[_-]token)['\"]?[ \t]*[:= ][ \t]*['\"]?)"
    r"(?=(?:[a-z_/+=-]*\d){3})[\w/+=-]{20,}"
)
_SIGNED_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\")]*(?:token|signature|sig|key)=[^\s'\")]*", re.IGNORECASE)

_ROOT = r"(?:file://)?(?:/|~[\w.-]*/|[A-Za-z]:[\\/]+|\\\\(?=[\w.-]+\\))"
_NAME = r"[\w.@+=~-]+"
# Folders that every machine has, and what manuals and web addresses begin with.
_IMPERSONAL = r"(?!(?:usr|etc|bin|dev|proc|sys|path|your|v\d|api|docs?|\.cache)/)"
_PATH_IN_TEXT = re.compile(
    r"(?:(?<![^\s'\"`(\[{=,:|])(?<!\]\()(?<!href=\")(?<!src=\")|(?<=huggingface\.co/))"
    rf"{_ROOT}{_IMPERSONAL}(?=[^\W\d]|\.\w)(?:{_NAME}[\\/]+)+(?P<last>{_NAME})"
)
_FOLDERS_IN_MESSAGE = re.compile(
    rf"(?<![^\s'\"`(\[=]){_ROOT}(?=\S)(?:(?:(?![:;,'\"] |\. | {_ROOT}| \w+://)[^\n])*[\\/](?=\S))?"
)
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|directory|folder|root)s?", re.IGNORECASE)
# These say where a model was loaded from or saved to. Nothing reads them back.
_PROVENANCE_KEY = re.compile(
    r"_?name_or_path|(cache|output|logging|save|offload|log|data|dataset|train)_(dir|folder|path|file)s?"
    r"|(tokenizer|vocab|merges|special_tokens_map|added_tokens|tokenizer_config|full_tokenizer)_file"
)
# Parts of a model that its class loads from wherever the config says.
_LOADED_KEY = re.compile(r"backbone|\w+_(tower|encoder)|audio_tokenizer_name_or_path")
# Text for the model to read or write, which may look like anything.
_MODEL_TEXT_KEY = re.compile(
    r".*(_token|_tokens|template|prompts?)|added_tokens_decoder|content|stop_strings|id2label|label2id|vocab|merges"
)
_MODEL_TEXT_FILE = re.compile(
    r"(?!.*(config|_map)\.json$|.*\.py$)"
    r"((.*[/_.-])?(vocab|merges|dict|labels?|tokens|tokenizer|tekken|normalizer)[\w.-]*|.*\.(jinja|tiktoken)|Modelfile)"
)


def is_model_text(file_name: str) -> bool:
    """A vocabulary or a template: what looks like a path there is text that the model knows."""
    return _MODEL_TEXT_FILE.fullmatch(file_name) is not None


def holds_token(content: bytes) -> bool:
    return re.search(_TOKEN.encode(), content) is not None


def without_secrets(text: str) -> str:
    return _ASSIGNED_SECRET.sub(r"\1", _SECRET.sub("", _SIGNED_QUERY.sub(r"\1", text)))


def without_paths(message: str) -> str:
    """One of our own messages, fit to publish: no token, and of each absolute path only its last name."""
    return _FOLDERS_IN_MESSAGE.sub("", without_secrets(message))


def prose_without_paths(text: str) -> str:
    """The same for a document that someone else wrote, where a slash seldom begins a path."""
    return _PATH_IN_TEXT.sub(r"\g<last>", without_secrets(text))


def paths_in_text(text: str) -> list[str]:
    return [match[0] for match in _PATH_IN_TEXT.finditer(text)]


def without_private(document: Document, *, keeps_paths: bool = False) -> Document:
    """Parsed JSON or YAML without tokens and absolute paths, at any depth.

    Code that comes with a model, as `auto_map` announces, may load whatever its config names. There, as with
    `keeps_paths`, only the paths that record where the model has been are removed. The others stop its upload.
    """
    has_code = isinstance(document, dict) and "auto_map" in document
    return cast(Document, _cleaned("", document, keeps_paths or has_code))


def keys_with_paths(value: Any, key: str = "") -> Iterator[str]:
    """The keys of a JSON document under which an absolute path lies."""
    if _MODEL_TEXT_KEY.fullmatch(key):
        return
    if isinstance(value, dict):
        for name, item in value.items():
            yield from [key or name] if _is_path("", name) else keys_with_paths(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from keys_with_paths(item, key)
    elif _is_path(key, value) or (isinstance(value, str) and paths_in_text(value)):
        yield key


def _is_path(key: str, value: object) -> bool:
    rest = r"" if _PATH_KEY.fullmatch(key) else r"[\w.-][^\n<>|]*[\\/]"
    return isinstance(value, str) and re.match(_ROOT + rest, value) is not None


def _cleaned(key: str, value: Any, keeps_paths: bool) -> Any:
    def may_stay(key: str) -> bool:
        if keeps_paths:
            return not _PROVENANCE_KEY.fullmatch(key)
        return bool(_MODEL_TEXT_KEY.fullmatch(key) or _LOADED_KEY.fullmatch(key))

    def is_private(key: str, item: object) -> bool:
        if isinstance(item, str) and (_SECRET_KEY.fullmatch(key) or re.fullmatch(_TOKEN, item)):
            return not re.fullmatch(r"<.*>|\[.*\]", item)  # such as {"token": "<image>"}
        return not may_stay(key) and _is_path(key, item)

    if _MODEL_TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {
            name: _cleaned(str(name), item, keeps_paths)
            for name, item in value.items()
            if not is_private(str(name), item) and not is_private("", name)
        }
    if isinstance(value, list):
        return [_cleaned(key, item, keeps_paths) for item in value if not is_private(key, item)]
    if isinstance(value, str):
        return without_secrets(value) if may_stay(key) else prose_without_paths(value)
    return value
