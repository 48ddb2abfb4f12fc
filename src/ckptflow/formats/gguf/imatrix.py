"""What `llama-imatrix` writes, as a GGUF or in its older `.dat` format. Only headers are read here."""

from collections.abc import Mapping
from math import prod
from pathlib import Path

from ckptflow.containers import gguf
from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.containers.stored import MAX_NAME_LENGTH, Stored, damaged, truncated
from ckptflow.errors import InputError
from ckptflow.formats.gguf.mixes import EMBEDDINGS, layer_of
from ckptflow.plan.output import Importance
from ckptflow.plan.view import Shape


def _no_imatrix(path: Path) -> InputError:
    return InputError(f"{path}: this is not an importance matrix; name the file that `llama-imatrix` wrote")


def _read_gguf(path: Path) -> dict[str, Importance]:
    tensors, entries = gguf.read_tensors(path), {}
    for key, sums in tensors.items():
        if (name := key.removesuffix(".in_sum2")) == key:
            continue
        counts, rows = tensors.get(f"{name}.counts"), prod(sums.shape[:-1])
        if not counts or not 0 < rows == prod(counts.shape) or {sums.dtype, counts.dtype} != {"float32"}:
            raise damaged(path, f"the sums and the counts of {name} do not match")
        entries[name] = Importance(sums, counts.strided([rows]))
    return entries


def _read_dat(path: Path) -> dict[str, Importance]:
    """A count of entries; then for each its name, a count of calls and its sums, each text or list after its length."""
    entries, size = {}, path.stat().st_size
    with path.open("rb") as file:

        def integer(most: int = 2**31 - 1) -> int:
            if len(data := file.read(4)) < 4:
                raise truncated(path, file.tell() + 4 - len(data))
            if (number := int.from_bytes(data, "little")) > most:
                raise _no_imatrix(path)
            return number

        for _ in range(integer(gguf.MAX_RECORDS)):
            name, calls, length = file.read(integer(MAX_NAME_LENGTH)).decode("latin-1"), integer(), integer()
            if not name.endswith(".weight") or not name.isprintable():
                raise _no_imatrix(path)
            entries[name] = Importance(Stored(str(path), file.tell(), "float32", (length,), (1,)), calls)
            if file.seek(4 * length, 1) > size:
                raise truncated(path, file.tell())
    return entries


def read_importance(path: Path, shapes: Mapping[str, Shape], layers: int) -> dict[str, Importance]:
    """For those of the model's tensors that the file lists. `layers` counts the ones that llama.cpp runs."""
    refuse_placeholder(path)
    with path.open("rb") as file:
        entries = _read_gguf(path) if file.read(4) == b"GGUF" else _read_dat(path)
    if not entries:
        raise _no_imatrix(path)

    def for_another_model(cause: str) -> InputError:
        return InputError(f"{path}: was made for another model: {cause}; run `llama-imatrix` on a GGUF of this one")

    fitting = {}
    for name, entry in entries.items():
        if name not in shapes:
            if layer_of(name) >= 0:  # a head that is tied in one file need not be in the other
                raise for_another_model(f"it lists {name}, which this model does not have")
            continue
        shape, found = (prod(shapes[name][:-2]), shapes[name][-1]), prod(entry.sums.shape)
        if found == prod(shape):
            fitting[name] = Importance(entry.sums.strided(shape), entry.counts)
        elif name not in EMBEDDINGS:
            raise for_another_model(f"it has {found:,} values for {name}, which needs {prod(shape):,}")
    if (last := max(map(layer_of, entries))) < layers - 1:
        absent = next(name for name, shape in shapes.items() if layer_of(name) > last and len(shape) > 1)
        raise for_another_model(f"it stops before {absent}")
    return fitting
