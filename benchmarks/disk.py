"""Writes a number of bytes straight to the disk, which no conversion can beat: `python benchmarks/disk.py BYTES`."""

import mmap
import os
import sys

BLOCK = 8 << 20

if __name__ == "__main__":
    block = mmap.mmap(-1, BLOCK)  # aligned to a page, as direct writes must be
    block.write(os.urandom(BLOCK))
    descriptor = os.open("bytes", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    for _ in range(round(int(sys.argv[1]) / BLOCK)):
        os.write(descriptor, block)
    os.fsync(descriptor)
