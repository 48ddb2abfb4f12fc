"""Checkpoints that many ranks wrote, as tensors joined from their shards."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from ckptflow.containers.state_dict import without_wrappers
from ckptflow.values.contents import Contents
from ckptflow.values.listings import ZERO_FILE
from ckptflow.values.names import published_name
from ckptflow.values.sharded import dcp, torchtitan, zero
from ckptflow.values.tensors import Tensor


def read_shards(weights: Mapping[str, str]) -> dict[str, Tensor]:
    """`weights` maps the names that `listings.find_shards` gave to paths."""
    files = {PurePosixPath(name).name: Path(path) for name, path in weights.items()}
    return zero.read_tensors(files) if any(map(ZERO_FILE.fullmatch, files)) else dcp.read_tensors(files)


def with_published_names(config_path: Path, contents: Contents) -> Contents:
    tensors = without_wrappers(contents.tensors)
    if torchtitan.EMBEDDING in tensors:
        return contents._replace(tensors=torchtitan.renamed(config_path, contents.config, tensors))
    return contents._replace(tensors={published_name(name, contents.config): t for name, t in tensors.items()})
