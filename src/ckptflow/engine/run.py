"""Writes a plan's files. Threads make chunks side by side, then take turns to write them in order."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from pathlib import Path

import numpy as np

from ckptflow.containers.dtypes import QUANTISED
from ckptflow.containers.registry import WRITERS
from ckptflow.containers.stored import Stored
from ckptflow.encodings.bits import LIBRARY_CODEC, Codec
from ckptflow.engine.assembly import Assembler
from ckptflow.engine.output import OutputFile
from ckptflow.engine.rounding import rounded
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.records.checkpoint import Copy
from ckptflow.records.digests import FileIdentity
from ckptflow.values.reading import Reader

MAX_THREADS = 8  # one file is written in order, so more would only cost memory
COMPILE_ABOVE_VALUES = 200_000_000  # numpy casts this many in the time that numba takes to load
_QUANTISING_COST = 5  # in casts

Progress = Callable[[int], object]  # called with each chunk's bytes


def _codec(plan: Plan, stored: Mapping[str, Stored]) -> Codec:
    work = sum(
        prod(tensor.view.shape) * (_QUANTISING_COST if tensor.dtype in QUANTISED else 1)
        for tensor in plan.tensors
        if any(stored[piece.tensor].dtype != tensor.dtype or piece.scale != 1 for piece in tensor.view.pieces)
    )
    if work <= COMPILE_ABOVE_VALUES:
        return LIBRARY_CODEC
    from ckptflow.encodings.kernels import COMPILED_CODEC

    return COMPILED_CODEC


def _write_weights(file: WeightFile, output: OutputFile, assembler: Assembler, threads: int, done: Progress) -> None:
    writer = WRITERS[file.container](output.write)
    writer.start([tensor.entry for tensor in file.tensors], file.metadata)

    def write_chunk(tensor: Planned, rows: range, is_last: bool, previous: Future[None] | None) -> None:
        data = rounded(assembler, tensor, rows).data if rows else b""
        if previous:
            previous.result()
        if rows.start == 0:
            writer.begin(tensor.entry)
        writer.write(data)
        if is_last:
            writer.end()
        done(len(data))

    pool, queued = ThreadPoolExecutor(threads), deque[Future[None]]()
    try:
        for tensor in file.tensors:
            chunks = assembler.chunks(tensor.view, threads) or [range(0)]
            for rows in chunks:
                queued.append(
                    pool.submit(write_chunk, tensor, rows, rows is chunks[-1], queued[-1] if queued else None)
                )
            while len(queued) > 64 * threads:
                queued.popleft().result()
        queued[-1].result()
    finally:
        pool.shutdown(cancel_futures=True)
    writer.finish()


def run(
    plan: Plan, stored: Mapping[str, Stored], folder: Path, threads: int, done: Progress
) -> dict[str, FileIdentity]:
    written = {}
    # glibc keeps freed blocks up to the largest that it has seen freed; without this, each chunk faults in new pages.
    np.empty(30 << 20, np.uint8)
    used = [stored[piece.tensor] for tensor in plan.tensors for piece in tensor.view.pieces]
    with Reader(used, _codec(plan, stored)) as reader:
        assembler = Assembler(stored, reader)
        for file in plan.weights:
            with OutputFile(folder / file.name) as output:
                _write_weights(file, output, assembler, min(threads, MAX_THREADS), done)
            written[file.name] = output.identity
        reader.confirm_intact()
    for name, content in plan.files.items():
        with OutputFile(folder / name) as output:
            output.write(Path(content.path).read_bytes() if isinstance(content, Copy) else content)
        written[name] = output.identity
    return written
