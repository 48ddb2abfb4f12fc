"""How an embedding model pools its hidden states: sentence-transformers' modules, and llama.cpp's key."""

import posixpath
from pathlib import Path

import msgspec

from ckptflow.containers.gguf import read_metadata
from ckptflow.errors import InputError, RefusalError
from ckptflow.plan.index import Index
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping, to_json

MODULES = "modules.json"
# llama.cpp's number -> sentence-transformers' flag, and the value of its newer key `pooling_mode`
_POOLINGS = {
    1: ("pooling_mode_mean_tokens", "mean"),
    2: ("pooling_mode_cls_token", "cls"),
    3: ("pooling_mode_lasttoken", "lasttoken"),
}
_STEPS = ("Transformer", "Pooling", "Normalize")  # those that llama.cpp has


class Module(msgspec.Struct, frozen=True):
    path: str
    type: str

    @property
    def step(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def config(self) -> str:
        return posixpath.normpath(posixpath.join(self.path, "config.json"))


def read_modules(path: Path) -> list[Module]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Module])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}: not a list of sentence-transformers modules ({error}); correct it or fetch it again"
        ) from error


def _modules(checkpoint: Checkpoint) -> list[Module]:
    return read_modules(Path(checkpoint.extras[MODULES])) if MODULES in checkpoint.extras else []


def pooling_files(checkpoint: Checkpoint) -> list[str]:
    """Those whose content `pooling_type` expresses."""
    return [MODULES, *(module.config for module in _modules(checkpoint) if module.step == "Pooling")]


def pooling_type(checkpoint: Checkpoint) -> int | None:
    """llama.cpp's number; None for a model that is no embedder. Refuses embeddings that llama.cpp cannot compute."""
    if checkpoint.format == "gguf":
        keys = read_metadata(checkpoint.place)
        return keys.get(f"{keys.get('general.architecture')}.pooling_type")
    modules = _modules(checkpoint)
    if others := [module for module in modules if module.step not in _STEPS]:
        raise _refusal(checkpoint, MODULES, f"it has a {others[0].step} module, which llama.cpp would skip")
    if not (name := next((module.config for module in modules if module.step == "Pooling"), None)):
        return None
    if name not in checkpoint.extras:
        raise InputError(f"{checkpoint.extras[MODULES]}: names a pooling module, but {name} is missing; restore it")
    config = read_mapping(Path(checkpoint.extras[name]))
    newer = config.get("pooling_mode") or []
    modes = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    modes = modes or (newer if isinstance(newer, list) else [newer])
    number = next((number for number, names in _POOLINGS.items() if len(modes) == 1 and modes[0] in names), None)
    if not number:
        raise _refusal(checkpoint, name, f"it pools by {modes}, and llama.cpp by one of mean, first and last token")
    if config.get("include_prompt") is False and number != 3:
        raise _refusal(checkpoint, name, "include_prompt is false, and llama.cpp pools over the prompt too")
    return number


def _refusal(checkpoint: Checkpoint, name: str, reason: str) -> RefusalError:
    return RefusalError(f"{checkpoint.extras[name]}: gguf cannot hold this model: {reason}. Formats that can: hf")


def modules_for(index: Index, format: str) -> dict[str, bytes]:
    """What makes sentence-transformers pool and normalise as llama.cpp does for a GGUF source."""
    checkpoint = index.source.checkpoint
    if (checkpoint.format, format) != ("gguf", "hf") or (number := pooling_type(checkpoint)) not in _POOLINGS:
        return {}
    keys = read_metadata(checkpoint.place)
    pooling = {"word_embedding_dimension": keys[f"{keys['general.architecture']}.embedding_length"]}
    pooling |= {flag: other == number for other, (flag, _) in _POOLINGS.items()}
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{step}" if n else "", "type": f"sentence_transformers.models.{step}"}
        for n, step in enumerate(_STEPS)
    ]
    return {MODULES: to_json(modules), "1_Pooling/config.json": to_json(pooling)}
