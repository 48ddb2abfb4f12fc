"""A new file, digested as it is written and on disk when it is closed.

Full buffers go to the disk directly where the system allows. Filling the page cache would cost more than all the rest
of a conversion, and would push the source out of it.
"""

import fcntl
import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from ckptflow.containers.writer import Bytes
from ckptflow.encodings.bits import Array
from ckptflow.records.digests import FileIdentity, new_digest

BUFFER_BYTES = 8 << 20
_BUFFERS = 4


def _new_buffer() -> Array:
    """Aligned to a page, as direct writes must be."""
    spare = np.empty(BUFFER_BYTES + mmap.PAGESIZE, np.uint8)
    return spare[-spare.ctypes.data % mmap.PAGESIZE :][:BUFFER_BYTES]


class OutputFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file, self._digest, self._size = path.open("xb", buffering=0), new_digest(), 0
        self._buffer, self._in_flight = _new_buffer(), deque[Future[Array]]()
        self._disk = ThreadPoolExecutor(1)  # only waits, so it is not counted among the threads
        with suppress(OSError):  # not every file system can
            fcntl.fcntl(self._file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._file:
            self._disk.shutdown(cancel_futures=bool(error))
            if not error:
                for write in self._in_flight:
                    write.result()
                self._send_cached(self._buffer[: self._size % BUFFER_BYTES])
                os.fsync(self._file.fileno())

    def _send_cached(self, data: Array) -> None:
        """For what is not a whole number of blocks."""
        fcntl.fcntl(self._file, fcntl.F_SETFL, 0)
        while len(data):
            data = data[self._file.write(data.data) :]

    def _send(self, buffer: Array) -> Array:
        if (sent := self._file.write(buffer.data)) < len(buffer):  # the next write tells why
            self._send_cached(buffer[sent:])
        return buffer

    def write(self, data: Bytes) -> None:
        self._digest.update(data)
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            room = self._buffer[self._size % BUFFER_BYTES :]
            part, rest = rest[: len(room)], rest[len(room) :]
            room[: len(part)] = part
            self._size += len(part)
            if len(part) == len(room):
                self._in_flight.append(self._disk.submit(self._send, self._buffer))
                self._buffer = self._in_flight.popleft().result() if len(self._in_flight) == _BUFFERS else _new_buffer()

    @property
    def identity(self) -> FileIdentity:
        return FileIdentity(self._size, self._digest.hexdigest())
