"""Writes a plan's files. Threads make chunks side by side, then take turns to write them in order."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from io import BytesIO
from math import prod
from pathlib import Path
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile

import numpy as np

from ckptflow.containers.dtypes import QUANTISED
from ckptflow.containers.registry import WRITERS
from ckptflow.containers.stored import as_matrix
from ckptflow.containers.writer import Bytes, Writer
from ckptflow.encodings.bits import LIBRARY_CODEC, Codec
from ckptflow.engine.output import BUFFER_BYTES, OutputFile
from ckptflow.engine.rounding import Encoder, is_quantised
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.records.checkpoint import Copy
from ckptflow.records.digests import FileIdentity
from ckptflow.values import Tensor, read_as, stored_parts
from ckptflow.values.reading import Reader

MAX_COPYING_THREADS = 8  # one file is written in order, so where there is little to compute, more only cost memory
QUEUED_VALUES = 16 << 20  # in all chunks that are not yet written: bounds memory on any number of threads
_SMALLEST_CHUNK_VALUES = 1 << 15  # what a smaller one counts as
COMPILE_ABOVE_VALUES = 200_000_000  # numpy casts this many in the time that numba takes to load
_DECODING_COST = 5  # in casts
SPOOL_BYTES = 16 << 20  # of an entry that waits for its turn; the rest of it waits on the disk

Progress = Callable[[int], object]  # called with each chunk's bytes


def _casting_work(tensor: Planned, stored: Mapping[str, Tensor]) -> int:
    sources = {stored[piece.tensor] for piece in tensor.view.pieces}
    if any(source.dtype in QUANTISED for source in sources):
        return _DECODING_COST * prod(tensor.view.shape)
    is_scaled = any(piece.scale != 1 or piece.is_mapped for piece in tensor.view.pieces)
    return prod(tensor.view.shape) if is_scaled or any(read_as(source) != tensor.dtype for source in sources) else 0


def _codec(plan: Plan, stored: Mapping[str, Tensor]) -> Codec:
    work = sum(_casting_work(tensor, stored) for tensor in plan.tensors)
    if work <= COMPILE_ABOVE_VALUES and not any(map(is_quantised, plan.tensors)):
        return LIBRARY_CODEC
    from ckptflow.encodings.schemes import COMPILED_CODEC

    return COMPILED_CODEC


def _is_bound_by_arithmetic(file: WeightFile, stored: Mapping[str, Tensor]) -> bool:
    sources = (stored[piece.tensor] for tensor in file.tensors for piece in tensor.view.pieces)
    return any(map(is_quantised, file.tensors)) or any(read_as(source) != source.dtype for source in sources)


class _TensorWriter:
    """Takes a tensor's chunks in order. The first entry goes straight out; scales wait until it is whole."""

    def __init__(self, writer: Writer, folder: Path, cleanup: ExitStack) -> None:
        self._writer = writer
        self._spools = [cleanup.enter_context(SpooledTemporaryFile(SPOOL_BYTES, dir=str(folder))) for _ in range(2)]  # noqa: SIM115

    def write(self, tensor: Planned, parts: Sequence[Bytes], *, is_first: bool, is_last: bool) -> None:
        if is_first:
            self._writer.begin(tensor.entry)
        self._writer.write(parts[0])
        for data, spool in zip(parts[1:], self._spools, strict=False):
            spool.write(data)
        if not is_last:
            return
        self._writer.end()
        for entry, spool in zip(tensor.entries[1:], self._spools, strict=False):
            self._writer.begin(entry)
            spool.seek(0)
            copyfileobj(spool, self._writer)
            self._writer.end()
            spool.truncate(spool.seek(0))


def _wait_for(queued: deque[tuple[Future[None], int]], values: int) -> int:
    """Until that many are written, and returns how many were. Waking for each chunk would slow a plain copy."""
    written, last = 0, None
    while queued and written < values:
        last, count = queued.popleft()
        written += count
    if last:
        last.result()  # each chunk waits for the one before, and passes its error on
    return written


def _write_tensors(file: WeightFile, writer: _TensorWriter, encoder: Encoder, threads: int, done: Progress) -> None:
    def write_chunk(tensor: Planned, rows: range, is_last: bool, previous: Future[None] | None) -> None:
        parts = encoder.encode(tensor, rows) if rows else [b""]
        if previous:
            previous.result()
        writer.write(tensor, parts, is_first=rows.start == 0, is_last=is_last)
        done(sum(map(len, parts)))

    pool, queued, room = ThreadPoolExecutor(threads), deque[tuple[Future[None], int]](), QUEUED_VALUES
    last = None
    try:
        for tensor in file.tensors:
            chunks = encoder.assembler.chunks(tensor.view, min(threads, MAX_COPYING_THREADS)) or [range(0)]
            for rows in chunks:
                values = max(len(rows) * as_matrix(tensor.view.shape)[1], _SMALLEST_CHUNK_VALUES)
                if room < values:
                    room += _wait_for(queued, max(values, QUEUED_VALUES // 2) - room)
                last = pool.submit(write_chunk, tensor, rows, rows is chunks[-1], last)
                queued.append((last, values))
                room -= values
        _wait_for(queued, QUEUED_VALUES - room)
    finally:
        pool.shutdown(cancel_futures=True)


def _write_weights(file: WeightFile, folder: Path, encoder: Encoder, threads: int, done: Progress) -> FileIdentity:
    with OutputFile(folder / file.name) as output, ExitStack() as cleanup:
        writer = WRITERS[file.container](output.write)
        writer.start([entry for tensor in file.tensors for entry in tensor.entries], file.metadata)
        _write_tensors(file, _TensorWriter(writer, folder, cleanup), encoder, threads, done)
        writer.finish()
    return output.identity


def run(
    plan: Plan, stored: Mapping[str, Tensor], folder: Path, threads: int, done: Progress
) -> dict[str, FileIdentity]:
    written = {}
    # glibc keeps freed blocks up to the largest that it has seen freed; without this, each chunk faults in new pages.
    np.empty(30 << 20, np.uint8)
    used = [stored[piece.tensor] for tensor in plan.tensors for piece in tensor.view.pieces]
    used += stored_parts(tuple(tensor.importance for tensor in plan.tensors))
    with Reader(used, _codec(plan, stored)) as reader, ThreadPoolExecutor(threads) as helpers:
        # Many threads can outnumber the queued chunks, so they share each chunk's rows.
        each = helpers.map if threads > MAX_COPYING_THREADS else map
        encoder = Encoder(stored, reader, QUEUED_VALUES // 2 // threads, each)
        for file in plan.weights:
            workers = threads if _is_bound_by_arithmetic(file, stored) else min(threads, MAX_COPYING_THREADS)
            written[file.name] = _write_weights(file, folder, encoder, workers, done)
        reader.confirm_intact()
    for name, content in plan.files.items():
        source = Path(content.path).open("rb") if isinstance(content, Copy) else BytesIO(content)  # noqa: SIM115
        with source, OutputFile(folder / name) as output:
            copyfileobj(source, output, BUFFER_BYTES)
        written[name] = output.identity
    return written
