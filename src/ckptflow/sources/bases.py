"""The model that an adapter says it was trained on, as an address."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptflow.errors import CkptflowError, InputError
from ckptflow.records.card import REPO
from ckptflow.sources.address import COMMIT, Address, parse_address
from ckptflow.sources.folders import open_folder
from ckptflow.values.listings import PEFT_CONFIG, Base, adapter_base

_REMEDY = "say where it is with `base:` or `--base`"
_CONFIGS = ("config.json", "model_config.yaml", PEFT_CONFIG)
_IN_HUB_CACHE = re.compile(rf".*/models--([^/]+?)--([^/]+)/snapshots/({COMMIT})/?")
# Language models from before the Hub had namespaces.
_OWNERS = {"distilgpt2": "distilbert"} | dict.fromkeys(
    ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community"
)


def named_base(address: Address) -> Address | None:
    """None if the source is no adapter. Fetches the adapter's config, and nothing else."""
    from ckptflow.formats.locate import adapter_files

    if address.kind == "url":
        return None
    with open_folder(address) as folder:
        if not (names := adapter_files(folder, folder.named)):
            return None
        config = folder.fetch(names[0])
    if not (named := adapter_base({names[0]: str(config)})):
        raise InputError(f"{address}: the adapter's {names[0]} names no base model; {_REMEDY}")
    # An adapter from the Hub must not make us read, and perhaps publish, whatever local folder it likes.
    if folder.is_local and (path := _on_disk(named.name, config.parent)):
        return Address("local", str(path))
    if names[0] == PEFT_CONFIG and (found := _on_hub(named)):
        return found
    raise InputError(f"{address}: the adapter's base, {named.name}, cannot be found; {_REMEDY}")


@contextmanager
def finding_base(adapter: Address) -> Iterator[None]:
    """For a base that the user did not name, and so would not recognise in a message."""
    try:
        yield
    except CkptflowError as error:
        raise type(error)(f"{adapter}: the adapter's base cannot be used: {error}; or {_REMEDY}") from error


def _on_disk(name: str, folder: Path) -> Path | None:
    """A relative path is from where the training ran, mostly above the adapter. LitGPT adds `checkpoints`."""
    written = os.path.expanduser(name)  # noqa: PTH111 - Path.expanduser raises on `~nobody`
    roots = (Path.cwd(), *folder.parents, folder)
    paths = (root / middle / written for middle in ("", "checkpoints") for root in roots)
    return next((path for path in paths if any(os.path.isfile(path / name) for name in _CONFIGS)), None)  # noqa: PTH113


def _on_hub(base: Base) -> Address | None:
    if cached := _IN_HUB_CACHE.fullmatch(base.name):
        return parse_address(f"hf://{cached[1]}/{cached[2]}@{cached[3]}")
    name = f"{_OWNERS[base.name]}/{base.name}" if base.name in _OWNERS else base.name
    if not re.fullmatch(REPO, name) or parse_address(name).kind != "hub":
        return None
    return parse_address(f"hf://{name}", base.revision)
