"""The digest of manifests and source identities: XXH3-128, as `xxhsum -H2` prints it."""

from pathlib import Path

import msgspec
import xxhash

new_digest = xxhash.xxh3_128


class FileIdentity(msgspec.Struct, frozen=True):
    size: int
    xxh3_128: str


def identify(path: Path) -> FileIdentity:
    import hashlib

    with path.open("rb", buffering=0) as file:
        digest = hashlib.file_digest(file, new_digest)
        return FileIdentity(file.tell(), digest.hexdigest())
