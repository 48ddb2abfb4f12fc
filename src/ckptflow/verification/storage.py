"""The storage check: every stored value against the planned one, rounded by a second implementation."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from threading import Lock

import msgspec
import numpy as np
import torch
from torch import Tensor

from ckptflow.containers.dtypes import REAL
from ckptflow.containers.stored import as_matrix
from ckptflow.errors import some
from ckptflow.verification.quantised import count_wrong
from ckptflow.verification.record import Storage
from ckptflow.verification.shaping import concatenated, rows_between
from ckptflow.verification.weight import Weight, Weights, are_identical, bits_of
from ckptflow.verification.workers import Meter, Workers

# Left in by training code and other tools. No program reads them, and a mask may hold infinity.
BUFFERS = re.compile(r".*(inv_freq|rope\.freqs|position_ids|\.(attn|attention)\.(bias|masked_bias|causal_mask))")
_BY_TOKEN = re.compile(
    r"(.*\.)?(embed_(tokens|in|out)|wte|tok_embeddings|token_embd|lm_head)(\.weight)?|output\.weight"
)
_FIRST_ROUNDINGS = (None, "float16", "bfloat16")
_COMPUTED_STEPS = 4
_OWNER = re.compile(r"^((model|transformer)\.)+")


def as_another_tool_names_them(planned: Weights, stored: Weights) -> Weights:
    """It may save a model with or without its head's prefix, and a tied pair under either name or both."""
    names = {_OWNER.sub("", name): name for name in stored}
    planned = {name if name in stored else names.get(_OWNER.sub("", name), name): w for name, w in planned.items()}
    planned_ends, stored_ends = (list(filter(_BY_TOKEN.fullmatch, weights)) for weights in (planned, stored))
    if len(planned_ends) == 1 and stored_ends:
        planned |= dict.fromkeys(stored_ends, planned.pop(planned_ends[0]))
    return planned


def _overflows(planned: Tensor, rounded: Tensor) -> bool:
    """Rounding to infinity is what torch does too, but it is never right."""
    if not rounded.is_floating_point() or torch.finfo(rounded.dtype).max >= torch.finfo(planned.dtype).max:
        return False
    bits, infinity = bits_of(rounded), bits_of(torch.tensor(torch.inf, dtype=rounded.dtype))
    if (bits & np.iinfo(bits.dtype).max).max() < infinity:
        return False
    return bool((rounded.isinf() & planned.isfinite()).any())


def _count_beyond_noise(planned: Tensor, rounded: Tensor, found: Tensor) -> int:
    """Another tool's float32 arithmetic may end a few steps from ours, and so round to the other side."""
    noise = _COMPUTED_STEPS * torch.finfo(torch.float32).eps * (planned.abs() + planned.abs().mean(1, keepdim=True))
    return int((~((found - planned).abs() <= (rounded - planned).abs() + noise)).sum())


class _Watched(msgspec.Struct, frozen=True, gc=False):
    check: "StorageCheck"
    name: str

    def __call__(self, rows: range) -> Tensor:
        return self.check.read(self.name, rows)


class StorageCheck:
    """The function check reads the planned values through `watched`, so that one reading serves both checks."""

    def __init__(
        self,
        planned: Weights,
        stored: Weights,
        meter: Meter,
        *,
        foreign: bool,
        weighted: Collection[str],
        vocab: int = 0,
    ) -> None:
        """A `foreign` result may have other dtypes than the plan, and other rows after the first `vocab` tokens.

        `weighted` names the tensors whose quantisation an imatrix may have guided.
        """
        self._weighted = weighted
        self._first_rounding: str | None = None
        self._planned, self._stored, self._meter, self._foreign = planned, stored, meter, foreign
        self._heights: dict[str, int] = {}  # how many rows of each tensor are to be compared
        self._unchecked: dict[str, np.ndarray | None] = {}  # by row; None until the tensor is first read
        self._differing, self._infinite, self._lock = Counter[str](), set[str](), Lock()
        self.is_exact = True  # so far, the stored values are the unrounded ones
        self.misfits = list(self._pair(vocab))

    def _pair(self, vocab: int) -> Iterator[str]:
        missing = [name for name in self._planned if name not in self._stored]
        if missing := [name for name in missing if not (self._foreign and BUFFERS.fullmatch(name))]:
            yield f"tensors are missing: {some(sorted(missing))}"
        if extra := [name for name in self._stored if name not in self._planned and not BUFFERS.fullmatch(name)]:
            yield f"tensors are unexpected: {some(extra)}"
        for name, planned in self._planned.items():
            if not (stored := self._stored.get(name)):
                continue
            is_padded = bool(self._foreign and vocab and _BY_TOKEN.fullmatch(name))
            may_cast = self._foreign and planned.dtype in REAL and (stored.dtype in REAL or stored.decode)
            if planned.shape[is_padded:] != stored.shape[is_padded:] or not (planned.dtype == stored.dtype or may_cast):
                yield f"{name} is {stored.dtype} {list(stored.shape)}, not {planned.dtype} {list(planned.shape)}"
            else:
                height = min(planned.shape[0], stored.shape[0], vocab) if is_padded else as_matrix(planned.shape)[0]
                self._heights[name], self._unchecked[name] = height, None

    def _claim(self, name: str, rows: range) -> list[range]:
        """The runs among these rows that nobody has checked yet."""
        with self._lock:
            if name not in self._unchecked:
                return []
            if (unchecked := self._unchecked[name]) is None:
                unchecked = self._unchecked[name] = np.ones(self._heights[name], bool)
            wanted = unchecked[rows.start : rows.stop]
            ends = [0, len(wanted)] if wanted.all() else np.flatnonzero(np.diff(wanted, prepend=0, append=0)).tolist()
            wanted[:] = False
            if not unchecked.any():
                del self._unchecked[name]
        return [rows[start:stop] for start, stop in zip(ends[::2], ends[1::2], strict=True) if start < stop]

    def _count_wrong(self, name: str, planned: Tensor, rows: range) -> int:
        """Other tools usually quantise a 16-bit copy of the model. The route that fitted last is tried first."""
        count = partial(
            count_wrong, stored=self._stored[name], rows=rows, foreign=self._foreign, weighted=name in self._weighted
        )
        counts = []
        for dtype in dict.fromkeys((self._first_rounding, *_FIRST_ROUNDINGS)) if self._foreign else [None]:
            counts.append(count(planned.to(getattr(torch, dtype)) if dtype else planned))
            if not counts[-1]:
                self._first_rounding = dtype or self._first_rounding
                break
        return min(counts)

    def _compare(self, name: str, planned: Tensor, rows: range) -> None:
        stored, overflows = self._stored[name], False
        if stored.decode:
            wrong, is_exact = self._count_wrong(name, planned, rows), False
        else:
            found = stored.raw(rows)
            expected = planned if planned.dtype == found.dtype else planned.float().to(found.dtype)
            wrong = 0 if are_identical(expected, found) else int(np.count_nonzero(bits_of(expected) != bits_of(found)))
            is_exact = expected is planned or (found.dtype == torch.float32 and planned.itemsize < 4)
            if wrong and self._foreign and self._planned[name].is_computed:
                wrong, is_exact = _count_beyond_noise(planned.float(), expected.float(), found.float()), False
            if not is_exact and not BUFFERS.fullmatch(name):
                overflows = _overflows(planned, expected)
        with self._lock:
            self.is_exact &= is_exact and not wrong
            if wrong:
                self._differing[name] += wrong
            if overflows:
                self._infinite.add(name)
        self._meter.advance(planned.numel())

    def read(self, name: str, rows: range) -> Tensor:
        block = self._planned[name].raw(rows)
        for run in self._claim(name, rows):
            self._compare(name, block[run.start - rows.start : run.stop - rows.start], run)
        return block

    def _watched(self, name: str) -> Weight:
        planned, stored = Weight(self._planned[name].shape, "float32", _Watched(self, name)), self._stored[name]
        if planned.shape == stored.shape:
            return planned
        height = self._heights[name]  # another tool's padding is taken as it is, and judged elsewhere
        return concatenated([rows_between(planned, 0, height), rows_between(stored, height, stored.shape[0])])

    @property
    def watched(self) -> Weights:
        return {name: self._watched(name) for name in self._planned if name in self._stored}

    def _check(self, name: str, rows: range) -> None:
        for run in self._claim(name, rows):
            self._compare(name, self._planned[name].raw(run), run)

    def finish(self, workers: Workers) -> tuple[Storage, list[str]]:
        """Checks whatever has not been read yet."""
        for name in list(self._unchecked):
            list(workers.over_blocks(partial(self._check, name), self._planned[name]))
        sizes = {name: height * as_matrix(self._planned[name].shape)[1] for name, height in self._heights.items()}
        failures, differing = list(self.misfits), {name: self._differing[name] for name in sorted(self._differing)}
        if differing:
            counts = (f"{name} ({count:,} of {sizes[name]:,})" for name, count in differing.items())
            failures.append(f"stored values differ from the planned ones in {some(counts, 8)}")
        if self._infinite:
            failures.append(f"values overflowed to infinity in {some(sorted(self._infinite))}")
        return Storage(len(sizes), sum(sizes.values()), differing, self._first_rounding), failures
