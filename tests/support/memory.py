"""Peak resident memory of a conversion in a process of its own."""

import subprocess
import sys

_CONVERT = """
import sys, ckptflow
from ckptflow.system.machine import usage_so_far
source, to, output, dtype, level = sys.argv[1:]
ckptflow.convert(source, to, output, dtype=dtype, verify=level)
assert level != "none" or not {"torch", "transformers"} & set(sys.modules)
print(usage_so_far().peak_bytes >> 20)
"""


def peak_mib(source, to, output, dtype, level):
    # Through a shell: a direct child would start with this process's peak.
    command = ["sh", "-c", '"$@"; exit $?', "-", sys.executable, "-c", _CONVERT, source, to, output, dtype, level]
    return int(subprocess.check_output(command))
