"""The storage check: every stored value against the planned one, rounded by torch or `gguf`."""

import re
from collections.abc import Collection, Iterator
from math import prod

import numpy as np
import torch

from ckptflow.containers.dtypes import REAL
from ckptflow.errors import some
from ckptflow.verification.quantised import count_wrong
from ckptflow.verification.record import Storage
from ckptflow.verification.weights import Weight, Weights

# Left in by other tools, and never read by a consumer.
_BUFFERS = re.compile(r".*(inv_freq|rope\.freqs|\.attn\.(bias|masked_bias|causal_mask))")


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()


def _count_differing(planned: torch.Tensor, stored: Weight, rows: range) -> int:
    if stored.decode:
        return count_wrong(planned, stored, rows, foreign=False)
    found = stored.raw(rows)
    if planned.dtype != found.dtype:
        planned = planned.float().to(found.dtype)
    return int(np.count_nonzero(_bits(planned) != _bits(found)))


class StorageCheck:
    """The forward pass reads planned values through `watched`, so that one reading serves both checks."""

    def __init__(self, planned: Weights, stored: Weights, *, is_ours: bool, padded: Collection[str] = ()) -> None:
        """Another tool may choose other dtypes, and another number of rows for the `padded` tensors."""
        self._planned, self._stored = planned, stored
        self._pending: dict[str, set[range]] = {}
        self._differing: dict[str, int] = {}
        self.rounded: set[str] = set()  # tensors whose stored values may not be the unrounded ones
        self.misfits = list(self._misfits(is_ours, padded))

    def _misfits(self, is_ours: bool, padded: Collection[str]) -> Iterator[str]:
        if missing := self._planned.keys() - self._stored.keys():
            yield f"tensors are missing: {some(sorted(missing))}"
        if extra := [name for name in self._stored if name not in self._planned and not _BUFFERS.fullmatch(name)]:
            yield f"tensors are unexpected: {some(extra)}"
        pairs = set()
        for name, planned in self._planned.items():
            if not (stored := self._stored.get(name)):
                continue
            axes = slice(name in padded and not is_ours, None)
            may_cast = not is_ours and planned.dtype in REAL and stored.dtype in REAL
            if planned.shape[axes] != stored.shape[axes] or (planned.dtype != stored.dtype and not may_cast):
                yield f"{name} is {stored.dtype} {list(stored.shape)}, not {planned.dtype} {list(planned.shape)}"
            elif (planned, stored) not in pairs:  # a tied head is the embedding again
                pairs.add((planned, stored))
                self._pending[name] = set(min(planned, stored, key=lambda weight: weight.shape).blocks())

    def _read(self, name: str, rows: range) -> torch.Tensor:
        block, stored = self._planned[name].raw(rows), self._stored[name]
        if stored.dtype != "float32" and block.dtype != getattr(torch, stored.dtype, None):
            self.rounded.add(name)
        if rows in self._pending.get(name, ()):
            self._pending[name].remove(rows)
            if count := _count_differing(block, stored, rows):
                self._differing[name] = self._differing.get(name, 0) + count
                self.rounded.add(name)
        return block

    @property
    def watched(self) -> Weights:
        return {
            name: Weight(weight.shape, "float32", lambda rows, name=name: self._read(name, rows))  # type: ignore[misc]
            for name, weight in self._planned.items()
        }

    def finish(self) -> tuple[Storage, list[str]]:
        """Checks whatever the forward pass has not read."""
        for name, blocks in self._pending.items():
            for rows in sorted(blocks, key=lambda rows: rows.start):
                self._read(name, rows)
        failures = list(self.misfits)
        if self._differing:
            counts = (f"{name} ({count:,} of {self._size(name):,})" for name, count in self._differing.items())
            failures.append(f"stored values differ from the planned ones in {some(counts, 8)}")
        return Storage(len(self._pending), sum(map(self._size, self._pending)), self._differing), failures

    def _size(self, name: str) -> int:
        return prod(self._stored[name].shape)
