"""The threads of a verification. Each takes a block of rows through reading, comparing and multiplying."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from math import prod
from queue import Empty, Queue
from threading import Event, Lock, Thread, local
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from ckptflow.verification.shaping import untransposed
from ckptflow.verification.weight import BLOCK_VALUES, Weight, are_identical

T = TypeVar("T")
_SMALL_VALUES = 1 << 17  # not worth handing to another thread
_ROW_STEP = 16


class Workers(ThreadPoolExecutor):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._count, self._scratch = threads, local()

    def over_blocks(self, function: Callable[[range], T], weight: Weight) -> Iterable[T]:
        size = prod(weight.shape)
        if size <= _SMALL_VALUES:
            return map(function, weight.blocks())
        return self.map(function, weight.blocks(min(BLOCK_VALUES, max(_SMALL_VALUES, size // self._count))))

    def are_identical(self, first: Weight, second: Weight) -> bool:
        first, second = untransposed(first, second) or (first, second)
        return first.shape == second.shape and all(
            self.over_blocks(lambda rows: are_identical(first.values(rows), second.values(rows)), first)
        )

    def _widened(self, block: Tensor) -> Tensor:
        """Into a buffer that each thread keeps: fresh pages for every block would cost more than the copy."""
        if block.dtype == torch.float32:
            return block.contiguous()
        if len(getattr(self._scratch, "values", ())) < block.numel():
            self._scratch.values = torch.empty(block.numel())
        buffer: Tensor = self._scratch.values
        return buffer[: block.numel()].view(block.shape).copy_(block)

    def multiply(self, inputs: Tensor, weight: Weight, transposed: bool) -> Tensor:
        """`inputs @ weight.T`, or `inputs @ weight` for a weight that is stored transposed, all in float32."""
        if not weight.multiply and (bases := untransposed(weight)):
            return self.multiply(inputs, bases[0], not transposed)
        if transposed:
            total = torch.zeros(len(inputs), weight.shape[1])
            for part in self.over_blocks(
                lambda rows: inputs[:, rows.start : rows.stop] @ self._widened(weight.values(rows)), weight
            ):
                total += part
            return total
        outputs = torch.empty(len(inputs), weight.shape[0])
        # On AMD's processors oneDNN is twice as fast as the BLAS that torch would pick.
        use_onednn = torch.backends.mkldnn.is_available() and len(inputs) > 1 and prod(weight.shape) > _SMALL_VALUES
        # It keeps a kernel for every shape that it has met, and each expert gets another number of tokens.
        prepared = (
            functional.pad(inputs, (0, 0, 0, -len(inputs) % _ROW_STEP)).contiguous().to_mkldnn()
            if use_onednn
            else inputs
        )

        def fill(rows: range) -> None:
            if weight.multiply:
                outputs[:, rows.start : rows.stop] = weight.multiply(inputs, rows)
            else:
                block = self._widened(weight.values(rows))
                outputs[:, rows.start : rows.stop] = functional.linear(prepared, block).to_dense()[: len(inputs)]

        list(self.over_blocks(fill, weight))
        return outputs


def release_memory() -> None:
    """glibc keeps what each thread has freed for that thread, so the peaks of one step and the next would add up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def working(threads: int) -> Iterator[Workers]:
    """torch gets one thread, since the workers already use every core that was granted."""
    before, workers = torch.get_num_threads(), Workers(threads)
    torch.set_num_threads(1)
    release_memory()
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
        release_memory()


class _AbandonedError(BaseException):
    pass


@contextmanager
def running_ahead(produce: Callable[[Callable[[T], None]], None]) -> Iterator[Callable[[], T]]:
    """Turns a function that hands items to a callback into one that returns the next item, or raises its error."""
    queue, abandoned = Queue[T | BaseException](1), Event()

    def put(item: T | BaseException) -> None:
        if abandoned.is_set():
            raise _AbandonedError
        queue.put(item)

    def work() -> None:
        with suppress(_AbandonedError):
            try:
                produce(put)
            except Exception as error:
                put(error)

    def take() -> T:
        if isinstance(item := queue.get(), BaseException):
            raise item
        return item

    (thread := Thread(target=work)).start()
    try:
        yield take
    finally:
        abandoned.set()
        with suppress(Empty):
            queue.get_nowait()
        thread.join()


class Meter:
    """Reports progress from any thread. `total` is an estimate, so the count never passes it."""

    def __init__(self, report: Callable[[int, int], object], total: int) -> None:
        self._report, self._total, self._done, self._lock = report, total, 0, Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done = min(self._done + amount, self._total)
            self._report(self._done, self._total)

    def finish(self) -> None:
        self.advance(self._total)
