"""Where LitGPT and transformers make something else of a folder than its files say."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ckptflow.errors import InputError
from ckptflow.records.documents import to_json
from ckptflow.tokenizer import Tokenizer
from ckptflow.tokenizer.description import CONFIG, GENERATION, JSON, MODEL
from ckptflow.tokenizer.side_files import with_true_bos
from ckptflow.tokenizer.text import plain
from ckptflow.verification.tokenizer import folder
from ckptflow.verification.tokenizer.reading import Finding, Reading

_ATTRIBUTES = (
    *(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")),
    *("padding_side", "truncation_side", "model_max_length", "model_input_names", "clean_up_tokenization_spaces"),
)


def read_as_litgpt(tokenizer: Tokenizer) -> Reading | None:
    """It loads the vocabulary's file alone, and adds or removes the BOS itself."""
    files = tokenizer.files
    main = next((name for name in (JSON, MODEL) if name in files), None)
    reading = folder.read_vocabulary({main: files[main]}, folder.Settings({}), False) if main else None
    if main is None or reading is None:
        return folder.read(tokenizer)
    config = with_true_bos(folder.document(files, CONFIG))
    if CONFIG in files and not isinstance(config.get("tokenizer_class"), str):
        raise InputError(f"{files[CONFIG]}: LitGPT cannot load the tokenizer without `tokenizer_class`")
    for role in ("bos", "eos") if main == JSON else ():
        if (token := config.get(f"{role}_token")) and folder.text_of(token) not in reading.tokens:
            raise InputError(f"{files[CONFIG]}: LitGPT cannot load the tokenizer, as its {role}_token is no token")
        stated = folder.document(files, GENERATION).get(f"{role}_token_id")
        index = reading.tokens.index(folder.text_of(token)) if token else stated
        reading.roles |= {role: index} if isinstance(index, int) else {}
    is_llama_3 = Path(files[main]).parent.name.startswith(("Meta-Llama-3", "Llama-3"))
    adds_bos = is_llama_3 or config.get("add_bos_token", config.get("tokenizer_class") == "LlamaTokenizer")
    bos = reading.roles.get("bos", -1)
    rest = reading.before[1:] if reading.before[:1] == (bos,) else reading.before
    reading.before = (bos, *rest) if adds_bos else rest
    reading.templates = folder.templates(tokenizer)
    return reading


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(level)


def auto_tokenizer(files: folder.Files, neighbour: str) -> Any:
    """What transformers loads from these files, for the model whose config.json lies beside `neighbour`.

    None if it cannot. The files may come from several folders, so they are gathered in one, with none of their code.
    """
    from transformers import AutoTokenizer

    config = Path(neighbour).with_name("config.json")
    stated = folder.document({"": str(config)}, "") if config.exists() else {}
    with TemporaryDirectory() as place, _quiet():
        for name, path in files.items():
            if "/" not in name and not name.endswith(".py"):
                content = Path(path).read_bytes()
                content = to_json(with_true_bos(folder.document(files, name))) if name == CONFIG else content
                Path(place, name).write_bytes(plain(content) if name.endswith((".json", ".txt")) else content)
        kept = {key: stated[key] for key in ("model_type", "tokenizer_class") if key in stated}
        Path(place, "config.json").write_bytes(to_json(kept))
        try:
            return AutoTokenizer.from_pretrained(place, trust_remote_code=False, local_files_only=True)
        except MemoryError:
            raise
        except Exception:  # its many classes refuse a file with errors of every kind
            return None


def _behaviour(files: folder.Files, neighbour: str, texts: list[str]) -> dict[str, Any] | None:
    if (loaded := auto_tokenizer(files, neighbour)) is None:
        return None
    with _quiet():
        ids = [loaded(text).input_ids for text in texts]
        decoded = [loaded.decode(row, skip_special_tokens=True) for row in ids]
    return {"token ids": ids, "decoded text": decoded} | {name: getattr(loaded, name, None) for name in _ATTRIBUTES}


def compare_in_transformers(
    source: Tokenizer, converted: Tokenizer, texts: list[str], expected: Reading
) -> Iterator[Finding]:
    """AutoTokenizer may rebuild a tokenizer by its class, so files with the same ids can still differ there."""
    neighbour = min(converted.files.values(), key=len)
    source_class, found_class = (
        folder.document(side.files, CONFIG).get("tokenizer_class") for side in (source, converted)
    )
    if source_class and source.files.keys() & {JSON} == converted.files.keys() & {JSON}:
        wanted = _behaviour(source.files, neighbour, texts)
    elif found_class not in (None, "PreTrainedTokenizerFast", "TokenizersBackend") and expected.encode:
        wanted = {"token ids": [[*expected.before, *ids, *expected.after] for ids in expected.encode(texts[:1])]}
        texts = texts[:1]  # classes differ among themselves on odd spaces and digits
    else:
        return
    if wanted is None:
        return
    if (found := _behaviour(converted.files, neighbour, texts)) is None:
        yield Finding("transformers cannot load the tokenizer")
    elif differing := [name for name, value in wanted.items() if found[name] != value]:
        yield Finding(f"in transformers, the tokenizer differs from the source's in: {', '.join(differing)}")
