"""Tests the CRC of each zip member from the reads that a conversion makes anyway, in whatever order they come."""

import os
from collections import defaultdict

from isal.isal_zlib import crc32, crc32_combine

from ckptflow.containers.stored import Member, Stored
from ckptflow.containers.torch_zip import damaged_member

_GAP_BYTES = 1 << 20


class Checksums:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, Member], dict[int, tuple[int, int]]] = defaultdict(dict)  # start -> size, CRC

    def note(self, stored: Stored, start: int, data: memoryview) -> None:
        if stored.member:
            self._seen[stored.path, stored.member][start] = len(data), crc32(data)

    def confirm(self, path: str, member: Member, descriptor: int) -> None:
        """Reads only what has not been noted."""
        seen, position, end, total = self._seen[path, member], member.start, member.start + member.size, 0
        for start in (*sorted(seen), end):
            while position < start and (gap := os.pread(descriptor, min(start - position, _GAP_BYTES), position)):
                total, position = crc32(gap, total), position + len(gap)
            if position == start < end:
                size, crc = seen[start]
                total, position = crc32_combine(total, crc, size), position + size
        if total != member.crc:
            raise damaged_member(path, member)
