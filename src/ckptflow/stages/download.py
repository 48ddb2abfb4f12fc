"""Stage 1: find a source's files, fetch those that a conversion reads, and record what they are."""

from pathlib import Path

import msgspec

from ckptflow.errors import ResourceError, own_errors
from ckptflow.records.checkpoint import Checkpoint, Origin, Source
from ckptflow.sources import Address, parse_address
from ckptflow.sources.folders import open_folder, own_files, own_tokenizer
from ckptflow.sources.identity import origin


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
    from ckptflow.formats.locate import check_headers, default_tokenizer, locate, locate_tokenizer

    def fetch_tokenizer(address: Address) -> tuple[dict[str, str], Origin]:
        folder = open_folder(address, memo)
        files = locate_tokenizer(folder, folder.named)
        return files, origin(address, folder, files, memo, 1)

    folder = open_folder(address, memo)
    checkpoint = locate(folder, folder.named)
    if identify and address.kind == "local":
        check_headers(checkpoint)
    tokenizer_files: dict[str, str] = {}
    tokenizer_origin = None
    if tokenizer:
        tokenizer_files, tokenizer_origin = fetch_tokenizer(tokenizer)
    elif default := default_tokenizer(checkpoint):
        try:
            tokenizer_files, tokenizer_origin = fetch_tokenizer(parse_address(default))
        except ResourceError as error:
            raise ResourceError(f"{address} needs a tokenizer; name a local one, or fetch {error}") from error
    replaced = tokenizer_origin is not None
    return Source(
        msgspec.structs.replace(checkpoint, tokenizer=tokenizer_files | own_tokenizer(checkpoint, replaced)),
        origin(address, folder, own_files(checkpoint, replaced) if identify else {}, memo, 1),
        tokenizer_origin,
    )


@own_errors()
def files_of(address: Address) -> Checkpoint:
    """Only what lies there: no tokenizer is added."""
    from ckptflow.formats.locate import locate

    folder = open_folder(address, None)
    return locate(folder, folder.named)
