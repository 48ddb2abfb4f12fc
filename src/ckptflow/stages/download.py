"""Stage 1: find a source's files, fetch those that a conversion reads, and record what they are."""

from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from ckptflow.errors import InputError, ResourceError, own_errors
from ckptflow.formats.gguf.general import card_in_keys
from ckptflow.formats.locate import check_headers, default_tokenizer, locate, locate_tokenizer, on_base, takes_base
from ckptflow.records.card import lasting
from ckptflow.records.checkpoint import Checkpoint, Origin, Source
from ckptflow.sources import Address, parse_address
from ckptflow.sources.bases import finding_base, named_base
from ckptflow.sources.folders import Folder, base_files, open_folder, own_files, own_tokenizer
from ckptflow.sources.identity import origin
from ckptflow.tokenizer import TokenIds, describe
from ckptflow.values.listings import adapter_base


@own_errors()
def download(
    address: Address,
    tokenizer: Address | None = None,
    *,
    base: Address | None = None,
    memo: Path | None = None,
    identify: bool = True,
) -> Source:
    """`memo` is a workflow's folder of remembered digests. Without `identify`, the model's files are not digested."""
    with open_folder(address, memo) as folder:
        checkpoint = locate(folder, folder.named, base is not None)
        if address.kind == "url" or (identify and address.kind == "local"):
            check_headers(checkpoint)
    trained_on = adapter_base(checkpoint.adapter) if checkpoint.adapter else None  # refuses before a base is fetched
    implied = lasting({"base_model": trained_on.name}) if trained_on else card_in_keys(checkpoint)
    checkpoint, base, base_folder = _completed(address, checkpoint, base, memo)
    tokenizer_files, tokenizer_origin = _other_tokenizer(address, checkpoint, tokenizer, memo)
    replaced = tokenizer_origin is not None
    own_origin = origin(address, folder, own_files(checkpoint, replaced) if identify else {}, memo, implied)
    base_origin, notes = None, folder.notes
    if base and base_folder:
        base_origin = origin(base, base_folder, base_files(checkpoint, replaced) if identify else {}, memo, {})
        own_origin, notes = _without_path_as_parent(own_origin, base), notes or base_folder.notes
    tokenizer_files |= own_tokenizer(checkpoint, replaced)
    checkpoint = replace(checkpoint, tokenizer=tokenizer_files, notes=checkpoint.notes + notes)
    return Source(checkpoint, own_origin, tokenizer_origin, base_origin)


def _completed(
    address: Address, checkpoint: Checkpoint, given: Address | None, memo: Path | None
) -> tuple[Checkpoint, Address | None, Folder | None]:
    """The checkpoint on its base, and where that is."""
    if given and not takes_base(checkpoint):
        raise InputError(f"{address}: is a whole model, and `base` is for adapters and sharded checkpoints; remove it")
    if base := given or (named_base(address) if checkpoint.adapter else None):
        with nullcontext() if given else finding_base(address), open_folder(base, memo) as folder:
            return on_base(checkpoint, folder, folder.named), base, folder
    if takes_base(checkpoint) and not checkpoint.configs:
        raise InputError(
            f"{address}: is a sharded checkpoint with no config.json in its folder or the one above; "
            "name the model that the training began from with `base:` or `--base`"
        )
    return checkpoint, None, None


def _without_path_as_parent(found: Origin, base: Address) -> Origin:
    """PEFT records a base such as models/base just as it does a repo's name."""
    is_path = base.kind == "local" and any(
        base.location.endswith(f"/{name}") for name in found.card.get("base_model", ())
    )
    return (
        replace(found, card={key: value for key, value in found.card.items() if key != "base_model"})
        if is_path
        else found
    )


def _other_tokenizer(
    address: Address, checkpoint: Checkpoint, given: Address | None, memo: Path | None
) -> tuple[dict[str, str], Origin | None]:
    """The one that the user names, or that the checkpoint implies but does not hold."""
    if given:
        return _fetch_tokenizer(given, memo)
    try:
        return _fetch_tokenizer(parse_address(name), memo) if (name := default_tokenizer(checkpoint)) else ({}, None)
    except ResourceError as error:
        raise ResourceError(f"{address} needs a tokenizer; name a local one, or fetch {error}") from error


def _fetch_tokenizer(address: Address, memo: Path | None) -> tuple[dict[str, str], Origin]:
    with open_folder(address, memo) as folder:
        files = locate_tokenizer(folder, folder.named)
        if address.kind == "url":
            describe(files, TokenIds(), None)  # or else a server's error message would stay pinned
    return files, origin(address, folder, files, memo, {})


@own_errors()
def files_of(address: Address) -> Checkpoint:
    """Only what lies there: no tokenizer or base is added."""
    with open_folder(address) as folder:
        checkpoint = locate(folder, folder.named)
    if takes_base(checkpoint):
        raise InputError(f"{address}: is an adapter or a sharded checkpoint, not a result; give it as the source")
    return checkpoint
