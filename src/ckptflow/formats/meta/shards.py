"""Joins the files of Meta's model-parallel ranks."""

from pathlib import Path

from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.state_dict import by_bare_name
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError, some
from ckptflow.plan.view import View, stack, transpose, whole
from ckptflow.values.leftovers import refuse_derived_weights

SHARD = "consolidated.{:02}.pth"
EMBEDDING_NAME = "tok_embeddings.weight"


def join_shards(
    paths: list[str], width: int, kv_heads: int
) -> tuple[dict[str, Stored], dict[str, View], dict[str, str]]:
    """Every shard's tensors, the joined views, and which tensors only repeat another."""
    shards = [read_state_dict(Path(path)) for path in paths]
    for path, shard in zip(paths, shards, strict=True):
        refuse_derived_weights(shard)
        if odd := [name for name in shard | shards[0] if _shape(shard, name) != _shape(shards[0], name)]:
            raise InputError(f"{path}: disagrees with {paths[0]} about {some(odd)}")
    stored = {f"{name} (shard {n})": tensor for n, shard in enumerate(shards) for name, tensor in shard.items()}
    views, copies = dict[str, View](), dict[str, str]()
    for name, stored_name in by_bare_name(paths[0], shards[0]).items():
        shape, keys = shards[0][stored_name].shape, [f"{stored_name} (shard {n})" for n in range(len(shards))]
        repeats = len(shards) if len(shape) != 2 else 1
        if name.endswith(("wk.weight", "wv.weight")):
            repeats = max(1, len(shards) // kv_heads)
        if name.endswith("wq.weight") and len(shape) == 2 and 0 < shape[0] * len(shards) < width:
            raise InputError(
                f"{Path(paths[0]).parent}: the shard {SHARD.format(len(shards))} is missing, "
                f"or dim in params.json is wrong: the weights call for {width // shape[0]} shards"
            )
        copies |= {key: keys[n - n % repeats] for n, key in enumerate(keys) if n % repeats}
        parts = [whole(key, shape) for key in keys[::repeats]]
        by_columns = name.endswith(("wo.weight", "w2.weight")) or (name == EMBEDDING_NAME and width not in shape[1:])
        if len(parts) == 1:
            views[name] = parts[0]
        else:
            views[name] = transpose(stack(list(map(transpose, parts)))) if by_columns else stack(parts)
    return stored, views, copies


def _shape(shard: dict[str, Stored], name: str) -> tuple[int, ...] | None:
    return shard[name].shape if name in shard else None
