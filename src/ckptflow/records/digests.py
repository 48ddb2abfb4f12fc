"""The digest of manifests and source identities: XXH3-128, as `xxhsum -H2` prints it."""

from pathlib import Path
from threading import Event

import msgspec
import xxhash

new_digest = xxhash.xxh3_128
READ_BYTES = 512 << 10  # stays in the processor's cache


class FileIdentity(msgspec.Struct, frozen=True):
    size: int
    xxh3_128: str


def identify(path: Path, abandoned: Event | None = None, read_bytes: int = READ_BYTES) -> FileIdentity:
    """Gives up once `abandoned` is set, so that an error or Ctrl-C need not wait for a hundred gigabytes."""
    digest, buffer = new_digest(), memoryview(bytearray(min(read_bytes, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            if abandoned and abandoned.is_set():
                raise InterruptedError
            digest.update(buffer[:size])
        return FileIdentity(file.tell(), digest.hexdigest())
