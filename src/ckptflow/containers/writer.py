"""What every container's writer has in common: tensors pass through once, in order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ckptflow.containers.dtypes import byte_size

Bytes = bytes | memoryview


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)


class Writer:
    """Call `start`; then `begin`, `write` (any number of times) and `end` for each entry; then `finish`."""

    def __init__(self, sink: Callable[[Bytes], None]) -> None:
        self._sink = sink
        self.position = 0

    def write(self, data: Bytes) -> None:
        self._sink(data)
        self.position += len(data)

    def start(self, entries: Sequence[Entry], metadata: dict[str, Any]) -> None:
        raise NotImplementedError

    def begin(self, entry: Entry) -> None:
        pass

    def end(self) -> None:
        pass

    def finish(self) -> None:
        pass
